-- Counts over the last minute, kept by the second. It is the twin of window.py: change both together.
--
-- A rate's field has all that most batches need, as doubles:
--   held                 tokens that running requests have taken
--   owed                 what went past the limit, and has yet to be in the window
--   total                the sum of the window's seconds, none of which is 0
--   oldest_ms            when the oldest second was last added to, if it is not the latest
--   latest_ms, latest    when the latest second was, and its count
--
-- `earlier:<name>` has those two numbers for each second before the latest, oldest first, in six bytes each.

local RATE, SECOND, SIZE = '<dddddd', '<I6I6', 12
local rates = {}

local function decode(packed)
  local held, owed, total, oldest_ms, latest_ms, latest = 0, 0, 0, 0, 0, 0
  if packed then held, owed, total, oldest_ms, latest_ms, latest = struct.unpack(RATE, packed) end
  return {held = held, owed = owed, total = total, oldest_ms = oldest_ms, latest_ms = latest_ms, latest = latest}
end

local function encode(rate)
  return (rate.held ~= 0 or rate.total > 0)
    and struct.pack(RATE, rate.held, rate.owed, rate.total, rate.oldest_ms, rate.latest_ms, rate.latest)
end

local function earlier_of(name, rate)
  return rate.total > rate.latest and get('earlier:' .. name, as_is) or ''
end

local function set_earlier(name, rate, earlier)
  rate.oldest_ms = earlier == '' and 0 or struct.unpack(SECOND, earlier)
  set('earlier:' .. name, earlier ~= '' and earlier, as_is)
end

local function insert(name, rate, count, at_ms)
  local start_ms = at_ms - at_ms % 1000
  if rate.total == 0 then
    rate.latest_ms, rate.latest = at_ms, count
  elseif rate.latest_ms < start_ms then
    local field, second = 'earlier:' .. name, struct.pack(SECOND, rate.latest_ms, rate.latest)
    if rate.total == rate.latest then rate.oldest_ms = rate.latest_ms end
    set(field, rate.total > rate.latest and get(field, as_is) .. second or second, as_is)
    rate.latest_ms, rate.latest = at_ms, count
  elseif rate.latest_ms < start_ms + 1000 then
    rate.latest_ms, rate.latest = math.max(rate.latest_ms, at_ms), rate.latest + count
  else
    local earlier, had = earlier_of(name, rate), 0
    local stop = #earlier  -- of the seconds that are not after this one
    while stop > 0 and struct.unpack(SECOND, earlier, stop - SIZE + 1) >= start_ms + 1000 do stop = stop - SIZE end
    local later = string.sub(earlier, stop + 1)
    if stop > 0 then
      local own_ms, own = struct.unpack(SECOND, earlier, stop - SIZE + 1)
      if own_ms >= start_ms then at_ms, had, stop = math.max(own_ms, at_ms), own, stop - SIZE end
    end
    set_earlier(name, rate, string.sub(earlier, 1, stop) .. struct.pack(SECOND, at_ms, had + count) .. later)
  end
  rate.total = rate.total + count
end

local function forget(name, rate)
  if rate.owed >= rate.total and rate.total > 0 and rate.latest_ms + WINDOW_MS <= now then
    -- Whole minutes at once, since there may be very many.
    local minutes = math.min(math.floor(rate.owed / rate.total), math.floor((now - rate.latest_ms) / WINDOW_MS))
    local earlier, moved = earlier_of(name, rate), {}
    for place = 1, #earlier, SIZE do
      local at_ms, count = struct.unpack(SECOND, earlier, place)
      moved[#moved + 1] = struct.pack(SECOND, at_ms + minutes * WINDOW_MS, count)
    end
    set_earlier(name, rate, table.concat(moved))
    rate.owed, rate.latest_ms = rate.owed - minutes * rate.total, rate.latest_ms + minutes * WINDOW_MS
    changed[name] = encode
  end
  while rate.total > 0 and (rate.total > rate.latest and rate.oldest_ms or rate.latest_ms) + WINDOW_MS <= now do
    local earlier, at_ms, count = earlier_of(name, rate), rate.latest_ms, rate.latest
    if earlier == '' then
      rate.latest = 0
    else
      at_ms, count = struct.unpack(SECOND, earlier)
      set_earlier(name, rate, string.sub(earlier, SIZE + 1))
    end
    local repaid = math.min(count, rate.owed)
    rate.total, rate.owed = rate.total - count, rate.owed - repaid
    if repaid > 0 then insert(name, rate, repaid, at_ms + WINDOW_MS) end
    changed[name] = encode
  end
end

local function wait_to_free(name, rate, count)
  if count <= 0 then return 0 end
  local before, at_ms = (count - 1) % rate.total, rate.latest_ms
  local minutes = (count - 1 - before) / rate.total
  if before < rate.total - rate.latest then
    local earlier, place, own = earlier_of(name, rate), 1, 0
    while before >= 0 do
      at_ms, own, place = struct.unpack(SECOND, earlier, place)
      before = before - own
    end
  end
  return at_ms + (minutes + 1) * WINDOW_MS - now
end

-- Whether `needed` fits each rate, and their Readings. Their limits are those after the first `skipped`.
function rates.read(names, limits, skipped, needed)
  local fits, readings = true, {}
  fetch(names, decode)
  for index = 1, #names do
    local name = names[index]
    local rate = fields[name]
    forget(name, rate)
    local counted = rate.total + rate.owed
    local excess = counted + rate.held + needed - limits[skipped + index]
    local wait_ms, reset_ms = 0, wait_to_free(name, rate, counted)
    if excess > 0 then
      fits, wait_ms = false, excess > counted and math.max(WINDOW_MS, reset_ms) or wait_to_free(name, rate, excess)
    end
    readings[index] = {counted + rate.held, wait_ms, reset_ms}
  end
  return fits, readings
end

function rates.add(name, count, at_ms, limit)
  local rate = get(name, decode)
  forget(name, rate)
  if limit then
    rate.owed = rate.owed + count
    count = math.max(math.min(rate.owed, limit - rate.total), 0)
    rate.owed = rate.owed - count
  end
  if count > 0 then insert(name, rate, count, at_ms) end
  changed[name] = encode
end

function rates.hold(names, tokens)
  if tokens == 0 then return end
  fetch(names, decode)
  for index = 1, #names do
    local rate = fields[names[index]]
    rate.held = rate.held + tokens
    changed[names[index]] = encode
  end
end

return rates
