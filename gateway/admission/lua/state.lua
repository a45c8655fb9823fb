-- How the store's state is read and written. The script begins with this, and ends with batch.lua.
--
-- The state is one hash, and a sorted set of the runs of leases by when each is next due. A cap, slot or rate is
-- the field of its own name. Each module lists its other fields, which are MessagePack unless it says otherwise.
--
-- The field `head` has the little that every batch must know:
--   has_history      the rates have been rebuilt
--   has_leases       so have the leases
--   runs             how many members the sorted set has, so that Redis cannot evict one of the two keys unnoticed
--   runs_due_ms      no run is due before this
--   loaded_due_ms    no loaded total is to be dropped before this
--   roll_call_ms     no worker becomes overdue before this
--   absent           the set of workers that were awaited or overdue after the last batch, if any were

local STATE, DUE = KEYS[1], KEYS[2]
local me, after, serial, now, operations, joining = cmsgpack.unpack(ARGV[1])
local AT_ONCE = 1000  -- values, since unpack has a limit

-- Redis runs the whole script for each batch. So a module is a function, which runs only if the batch needs it.
local modules, exports = {}, {}

local function require(name)
  if not exports[name] then exports[name] = modules[name]() end
  return exports[name]
end

-- Fields are read once and written at the end, so that an error leaves nothing half done. false is absent.
-- `changed` has the `encode` of each field that is to be written.
-- A `decode` gets false for an absent field, and an `encode` gives false for one that is to be deleted.

local fields, changed, due = {}, {}, {}

local function decode_any(packed)
  return packed and cmsgpack.unpack(packed)
end

local function as_is(packed)
  return packed
end

local function get(field, decode)
  local value = fields[field]
  if value == nil then
    value = (decode or decode_any)(redis.call('HGET', STATE, field))
    fields[field] = value
  end
  return value
end

-- Runs a command on the hash, with as many of `arguments` from `first` on as it can take.
local function call(command, arguments, first)
  local last = first + AT_ONCE - 1
  return redis.call(command, STATE, unpack(arguments, first, last < #arguments and last or #arguments))
end

-- Reads several into `fields`, with one command.
local function fetch(names, decode)
  local found, skipped = nil, -AT_ONCE
  for index = 1, #names do
    local name = names[index]
    if fields[name] == nil then
      if index > skipped + AT_ONCE then found, skipped = call('HMGET', names, index), index - 1 end
      fields[name] = decode(found[index - skipped])
    end
  end
end

local function set(field, value, encode)
  fields[field], changed[field] = value, encode or cmsgpack.pack
end

local function finish(outcome)
  local reply, written, count, deleted = cmsgpack.pack(outcome), {}, 0, {}
  for field, encode in pairs(changed) do
    local value = fields[field]
    local packed = value and encode(value)
    if packed then
      written[count + 1], written[count + 2], count = field, packed, count + 2
    else
      deleted[#deleted + 1] = field
    end
  end
  -- HSET comes first, because a Redis that is out of memory refuses only a script's first write.
  for first = 1, #written, AT_ONCE do call('HSET', written, first) end
  for first = 1, #deleted, AT_ONCE do call('HDEL', deleted, first) end
  for field, due_ms in pairs(due) do
    if due_ms then redis.call('ZADD', DUE, due_ms, field) else redis.call('ZREM', DUE, field) end
  end
  return reply
end

local own_field = 'worker:' .. me
fetch({'head', own_field}, decode_any)
local head = fields.head or {runs = 0, roll_call_ms = 0}

-- Nothing depends on the sorted set until a run is due, so its loss need not be noticed before then.
if (not fields.head or (head.runs_due_ms or math.huge) <= now) and head.runs ~= redis.call('ZCARD', DUE) then
  redis.call('UNLINK', STATE, DUE)
  fields, head = {}, {runs = 0, roll_call_ms = 0}
end

local function set_head(name, value)
  head[name] = value
  set('head', head)
end

-- While a worker is awaited its holds are unknown, so no question is answered.
local function is_closed()
  return head.absent and require('workers').is_any_awaited()
end
