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
  exports[name] = exports[name] or modules[name]()
  return exports[name]
end

-- Fields are read once and written at the end, so that an error leaves nothing half done. false is absent.
-- A `decode` gets false for an absent field, and an `encode` gives false for one that is to be deleted.

local fields, encoders, due = {}, {}, {}

local function decode_any(packed)
  return packed and cmsgpack.unpack(packed)
end

local function as_is(packed)
  return packed
end

local function get(field, decode)
  if fields[field] == nil then fields[field] = (decode or decode_any)(redis.call('HGET', STATE, field)) end
  return fields[field]
end

-- Reads several into `fields`, with one command.
local function fetch(names, decode)
  local found, first = nil, 1
  for index = 1, #names do
    if fields[names[index]] == nil then
      if not found or index >= first + AT_ONCE then
        first = index
        found = redis.call('HMGET', STATE, unpack(names, first, math.min(first + AT_ONCE - 1, #names)))
      end
      fields[names[index]] = decode(found[index - first + 1])
    end
  end
end

local function set(field, value, encode)
  fields[field], encoders[field] = value, encode or cmsgpack.pack
end

local function write(command, arguments)
  for first = 1, #arguments, AT_ONCE do
    redis.call(command, STATE, unpack(arguments, first, math.min(first + AT_ONCE - 1, #arguments)))
  end
end

local function finish(outcome)
  local reply, written, count, deleted = cmsgpack.pack(outcome), {}, 0, {}
  for field, encode in pairs(encoders) do
    local packed = fields[field] and encode(fields[field])
    if packed then
      written[count + 1], written[count + 2], count = field, packed, count + 2
    else
      deleted[#deleted + 1] = field
    end
  end
  write('HSET', written)  -- first, because a Redis that is out of memory refuses only a script's first write
  write('HDEL', deleted)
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
