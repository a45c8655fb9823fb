-- Who uses the store. The usual batch reads only its own worker's field, and does not need this module.
--
-- Its fields:
--   workers        the set of their ids
--   worker:<id>    {serial, seen_ms}

local AWAITED = -1
local workers = {}

local function roster()
  return get('workers') or {}
end

local function list(id, is_listed)
  local ids = roster()
  if ids[id] ~= is_listed then
    ids[id] = is_listed
    set('workers', ids)
  end
end

local function await(id)
  list(id, true)
  set('worker:' .. id, {serial = AWAITED, seen_ms = now})
  set_head('absent', head.absent or {})
  head.absent[id] = true
end

local function has_heard_anyone()
  for id in pairs(roster()) do
    if get('worker:' .. id).seen_ms + DEAF_MS > now then return true end
  end
  return false
end

function workers.is_any_awaited()
  for id in pairs(head.absent) do
    local worker = get('worker:' .. id)
    if worker and worker.serial == AWAITED then return true end
  end
  return false
end

function workers.keep_alive(id)
  local worker = get('worker:' .. id)
  if worker then set('worker:' .. id, {serial = worker.serial, seen_ms = now}) end
end

-- Whether this batch is to be applied.
function workers.recognise()
  if not has_heard_anyone() then
    for id in pairs(roster()) do workers.keep_alive(id) end
  end
  local known = get(own_field)
  if after > 0 and (not known or (known.serial > AWAITED and known.serial < after)) then
    await(me)
    for id in pairs(roster()) do await(id) end
    set_head('has_leases', nil)
    return joining
  end
  if joining then return not known or known.serial < serial end
  return known and known.serial == after
end

function workers.join(own_holds, expected, history)
  local holds, rates = require('holds'), require('rates')
  list(me, true)
  for _, id in ipairs(expected) do
    if not get('worker:' .. id) then await(id) end
  end
  for _, count in ipairs(head.has_history and {} or history) do rates.add(unpack(count)) end
  set_head('has_history', true)
  local ids = roster()
  if not next(ids, (next(ids))) then set_head('has_leases', nil) end  -- alone, so a loss may have gone unnoticed
  require('loaded').distrust_all()
  local before = holds.release_all(me)
  for _, hold in ipairs(own_holds) do
    local id, packed, request_rates, admitted_ms = unpack(hold)
    holds.put(id, packed)
    for _, name in ipairs(before[id] and {} or request_rates) do rates.add(name, 1, admitted_ms) end
  end
end

function workers.retire(id)
  require('holds').release_all(id)
  require('loaded').distrust_all()
  list(id, nil)
  set('worker:' .. id, false)
  if id ~= me then set_head('has_leases', nil) end  -- it may have posted some that it never granted
end

-- Who is awaited, and who is overdue. Only when the time has come does it look at those who were neither before.
function workers.call_roll()
  local is_of_all = head.roll_call_ms <= now
  local awaited, overdue, absent, next_ms = {}, {}, {}, is_of_all and now + SILENCE_MS or head.roll_call_ms
  for id in pairs(is_of_all and roster() or head.absent) do
    local worker = get('worker:' .. id)
    if worker then
      local overdue_ms = worker.seen_ms + SILENCE_MS
      if worker.serial == AWAITED then awaited[#awaited + 1], absent[id] = id, true end
      if overdue_ms <= now then overdue[#overdue + 1], absent[id] = id, true end
      if not absent[id] then next_ms = math.min(next_ms, overdue_ms) end
    end
  end
  set_head('absent', next(absent) and absent)
  set_head('roll_call_ms', next_ms)
  return awaited, overdue
end

return workers
