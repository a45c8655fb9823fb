-- Money, and what was spent and is held under each cap. An amount is Digits: four in base 2^48, the highest first.
--
-- A cap's field is the digits of `spent` and of `held`, as eight doubles.

local BASE, CAP, ZERO = 2 ^ 48, '<dddddddd', {0, 0, 0, 0}
local money = {ZERO = ZERO}

local function add(left, right, sign)
  local a, b = left[1] + sign * right[1], left[2] + sign * right[2]
  local c, d = left[3] + sign * right[3], left[4] + sign * right[4]
  if d < 0 then c, d = c - 1, d + BASE elseif d >= BASE then c, d = c + 1, d - BASE end
  if c < 0 then b, c = b - 1, c + BASE elseif c >= BASE then b, c = b + 1, c - BASE end
  if b < 0 then a, b = a - 1, b + BASE elseif b >= BASE then a, b = a + 1, b - BASE end
  return {a, b, c, d}
end

local function exceeds(left, right)
  for index = 1, 4 do
    if left[index] ~= right[index] then return left[index] > right[index] end
  end
  return false
end

local function decode(packed)
  if not packed then return {spent = ZERO, held = ZERO} end
  local a, b, c, d, e, f, g, h = struct.unpack(CAP, packed)
  return {spent = {a, b, c, d}, held = {e, f, g, h}}
end

local function encode(cap)
  local spent = cap.spent
  return (exceeds(spent, ZERO) or exceeds(cap.held, ZERO))
    and struct.pack(CAP, spent[1], spent[2], spent[3], spent[4], unpack(cap.held))
end

money.exceeds = exceeds

-- Whether `amount` fits each cap, and what each has without it. `loaded` has the totals that are kept apart.
function money.afford(names, limits, amount, loaded)
  local fits, committed = true, {}
  fetch(names, decode)
  for index = 1, #names do
    local cap = fields[names[index]]
    committed[index] = add(loaded and loaded[names[index]] or cap.spent, cap.held, 1)
    fits = fits and not exceeds(add(committed[index], amount, 1), limits[index])
  end
  return fits, committed
end

function money.hold(names, amount, sign)
  fetch(names, decode)
  for index = 1, #names do
    local cap = fields[names[index]]
    cap.held = add(cap.held, amount, sign)
    set(names[index], cap, encode)
  end
end

function money.raise(names, totals, on_demand)
  fetch(names, decode)
  for index = 1, #names do
    local cap = fields[names[index]]
    if exceeds(totals[index], cap.spent) then
      cap.spent = totals[index]
      set(names[index], cap, encode)
    end
  end
  for name, spent in pairs(on_demand) do require('loaded').raise(name, spent) end
end

function money.forget(names)
  fetch(names, decode)
  for _, name in ipairs(names) do set(name, {spent = ZERO, held = fields[name].held}, encode) end
end

return money
