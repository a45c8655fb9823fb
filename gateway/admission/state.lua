-- The first part of the store's script, before the other Lua files here: how state is read and written.
--
-- It is one hash, whose fields are MessagePack, and a sorted set of the runs of leases by when each is next due.
-- The hash counts the set's members, so Redis cannot evict one of the two unnoticed.

local STATE, DUE, batch = KEYS[1], KEYS[2], cmsgpack.unpack(ARGV[1])
local me, now = batch.worker_id, batch.now_ms

-- Fields are read once and written at the end, so that an error leaves nothing half done. false is absent.

local fields, changed, due = {}, {}, {}

local function get(field)
  if fields[field] == nil then
    local packed = redis.call('HGET', STATE, field)
    fields[field] = packed and cmsgpack.unpack(packed)
  end
  return fields[field]
end

local function set(field, value)
  fields[field], changed[field] = value, true
end

local function finish(outcome)
  local written = {}
  for field in pairs(changed) do
    if fields[field] then
      written[#written + 1] = field
      written[#written + 1] = cmsgpack.pack(fields[field])
    else
      redis.call('HDEL', STATE, field)
    end
  end
  for first = 1, #written, 1000 do  -- unpack has a limit
    redis.call('HSET', STATE, unpack(written, first, math.min(first + 999, #written)))
  end
  for field, due_ms in pairs(due) do
    if due_ms then redis.call('ZADD', DUE, due_ms, field) else redis.call('ZREM', DUE, field) end
  end
  return cmsgpack.pack(outcome)
end

if (get('runs') or 0) ~= redis.call('ZCARD', DUE) then
  redis.call('UNLINK', STATE, DUE)
  fields = {}
end
