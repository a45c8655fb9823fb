-- Money is 56 digits, worked on in four limbs that a double holds exactly.

local LIMB, ZERO = 1e14, string.rep('0', 56)

local function limb(digits, index)
  return tonumber(string.sub(digits, index * 14 - 13, index * 14))
end

local function add(left, right, sign)
  local limbs, carry = {}, 0
  for index = 4, 1, -1 do
    local sum = limb(left, index) + sign * limb(right, index) + carry
    carry = sum < 0 and -1 or sum >= LIMB and 1 or 0
    limbs[index] = sum - carry * LIMB
  end
  return string.format('%014d%014d%014d%014d', unpack(limbs))
end

local function exceeds(left, right)
  for index = 1, 4 do
    local difference = limb(left, index) - limb(right, index)
    if difference ~= 0 then return difference > 0 end
  end
  return false
end
