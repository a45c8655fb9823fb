-- Money, and what was spent and is held under each cap. An amount is Digits: four in base 2^48, the highest first.
--
-- A cap is the digits of what was spent and then of what is held, and its field has them as eight doubles.

local BASE, CAP, ZERO = 2 ^ 48, '<dddddddd', {0, 0, 0, 0}
local NOTHING = string.rep('\0', 64)
local money = {ZERO = ZERO}

-- Puts right the digits of a sum or a difference of two amounts.
local function carry(a, b, c, d)
  if d < 0 then c, d = c - 1, d + BASE elseif d >= BASE then c, d = c + 1, d - BASE end
  if c < 0 then b, c = b - 1, c + BASE elseif c >= BASE then b, c = b + 1, c - BASE end
  if b < 0 then a, b = a - 1, b + BASE elseif b >= BASE then a, b = a + 1, b - BASE end
  return a, b, c, d
end

local function is_below(amount, a, b, c, d)
  if amount[1] ~= a then return amount[1] < a end
  if amount[2] ~= b then return amount[2] < b end
  if amount[3] ~= c then return amount[3] < c end
  return amount[4] < d
end

local function decode(packed)
  local a, b, c, d, e, f, g, h = struct.unpack(CAP, packed or NOTHING)
  return {a, b, c, d, e, f, g, h}
end

local function encode(cap)
  local packed = struct.pack(CAP, unpack(cap))
  return packed ~= NOTHING and packed
end

local function set_spent(name, spent)
  local cap = fields[name]
  cap[1], cap[2], cap[3], cap[4] = unpack(spent)
  changed[name] = encode
end

function money.exceeds(left, right)
  return is_below(right, unpack(left))
end

-- Whether `amount` fits each cap, and what each has without it. `loaded` has the totals that are kept apart.
function money.afford(names, limits, amount, loaded)
  local fits, committed = true, {}
  fetch(names, decode)
  for index = 1, #names do
    local cap = fields[names[index]]
    local spent = loaded and loaded[names[index]] or cap
    local a, b, c, d = carry(spent[1] + cap[5], spent[2] + cap[6], spent[3] + cap[7], spent[4] + cap[8])
    committed[index] = {a, b, c, d}
    fits = fits and not is_below(limits[index], carry(a + amount[1], b + amount[2], c + amount[3], d + amount[4]))
  end
  return fits, committed
end

function money.hold(names, amount, sign)
  local a, b, c, d = sign * amount[1], sign * amount[2], sign * amount[3], sign * amount[4]
  fetch(names, decode)
  for index = 1, #names do
    local cap = fields[names[index]]
    cap[5], cap[6], cap[7], cap[8] = carry(cap[5] + a, cap[6] + b, cap[7] + c, cap[8] + d)
    changed[names[index]] = encode
  end
end

function money.raise(names, totals, on_demand)
  fetch(names, decode)
  for index = 1, #names do
    if is_below(fields[names[index]], unpack(totals[index])) then set_spent(names[index], totals[index]) end
  end
  for name, spent in pairs(on_demand) do require('loaded').raise(name, spent) end
end

function money.forget(names)
  fetch(names, decode)
  for _, name in ipairs(names) do set_spent(name, ZERO) end
end

return money
