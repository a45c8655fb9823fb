-- What running requests have taken. A slot's field is the number of its holds, as a double.
--
-- `hold:<worker>:<id>` is a hold as script.py packs it, and is stored as it came.

local money, rates = require('money'), require('rates')
local holds, own = {}, 'hold:' .. me .. ':'

local function decode(packed)
  if not packed then return false end
  local tokens, amount, caps, slots, token_rates, pending = cmsgpack.unpack(packed)
  return {
    packed = packed, tokens = tokens, amount = amount,
    caps = caps, slots = slots, token_rates = token_rates, pending = pending,
  }
end

local function encode(hold)
  if not hold.is_amended then return hold.packed end
  local length = cmsgpack.unpack_one(hold.packed)  -- of the tokens, which come first
  return cmsgpack.pack(hold.tokens) .. string.sub(hold.packed, length + 1)
end

local function decode_slot(packed)
  return packed and struct.unpack('<d', packed) or 0
end

local function encode_slot(count)
  return count > 0 and struct.pack('<d', count)
end

local function take(hold, sign)
  local slots = hold.slots
  fetch(slots, decode_slot)
  for index = 1, #slots do
    local name = slots[index]
    fields[name], changed[name] = fields[name] + sign, encode_slot
  end
  money.hold(hold.caps, hold.amount, sign)
  rates.hold(hold.token_rates, sign * hold.tokens)
  if hold.pending then require('leases').move(hold.pending, sign) end
end

local function drop(field)
  local hold = get(field, decode)
  if hold then
    take(hold, -1)
    set(field, false)
  end
  return hold
end

local function put(field, hold)
  drop(field)
  set(field, hold, encode)
  take(hold, 1)
end

-- `limits` are those of the hold's caps, its slots, the request rates and its token rates, in one list.
-- `generations` is by the names of the caps whose totals are loaded on demand, or false.
function holds.admit(id, packed, limits, generations, request_rates, admitted_ms, tokens_needed)
  if is_closed() then return {'closed'} end
  local hold, loaded = decode(packed), generations and require('loaded').use(generations)
  if generations and not loaded then return {'unloaded'} end
  local fits, committed = money.afford(hold.caps, limits, hold.amount, loaded)
  local slots, running, skipped = hold.slots, {}, #hold.caps
  fetch(slots, decode_slot)
  for index = 1, #slots do
    running[index] = fields[slots[index]]
    fits = fits and running[index] < limits[skipped + index]
  end
  local requests_fit, requests = rates.read(request_rates, limits, skipped + #slots, 1)
  local tokens_fit, tokens = rates.read(hold.token_rates, limits, skipped + #slots + #request_rates, tokens_needed)
  fits = fits and requests_fit and tokens_fit
  if fits then
    put(own .. id, hold)
    for index = 1, #request_rates do rates.add(request_rates[index], 1, admitted_ms) end
  end
  return {fits and 'granted' or 'refused', committed, running, requests, tokens}
end

function holds.grow(id, packed, limits, generations)
  if is_closed() then return {'closed'} end
  local hold, loaded = decode(packed), generations and require('loaded').use(generations)
  if generations and not loaded then return {'unloaded'} end
  local before = drop(own .. id)
  local fits, committed = money.afford(hold.caps, limits, hold.amount, loaded)
  if before then put(own .. id, fits and hold or before) end
  return {before and fits and 'granted' or 'refused', committed}
end

-- What follows `packed` is the admission of what the move adds.
function holds.move(id, packed, ...)
  local before = not is_closed() and drop(own .. id)
  if not before then return {'closed'} end
  local verdict = holds.admit(...)
  put(own .. id, verdict[1] == 'granted' and decode(packed) or before)
  return verdict
end

holds.decode = decode

function holds.put(id, packed)
  put(own .. id, decode(packed))
end

function holds.amend(id, packed)
  if get(own .. id, decode) then holds.put(id, packed) end
end

function holds.amend_tokens(id, tokens)
  local field = own .. id
  local hold = get(field, decode)
  if not hold then return end
  rates.hold(hold.token_rates, tokens - hold.tokens)
  hold.tokens, hold.is_amended = tokens, true
  set(field, hold, encode)
end

function holds.release(id)
  drop(own .. id)
end

-- Returns the set of their ids.
function holds.release_all(worker_id)
  local prefix, released, cursor = 'hold:' .. worker_id .. ':', {}, '0'
  repeat
    local page = redis.call('HSCAN', STATE, cursor, 'MATCH', prefix .. '*', 'COUNT', 10000)
    cursor = page[1]
    for place = 1, #page[2], 2 do get(page[2][place], decode) end
  until cursor == '0'
  for field, hold in pairs(fields) do
    if hold and string.sub(field, 1, #prefix) == prefix then released[string.sub(field, #prefix + 1)] = true end
  end
  for id in pairs(released) do drop(prefix .. id) end
  return released
end

return holds
