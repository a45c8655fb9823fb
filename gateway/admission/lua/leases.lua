-- The leases. It is the twin of memory_leases.py and of the tree under that: change them together.
--
-- Its fields:
--   run:<root><first>           blocks that follow one another, by the hashes of their space and of their first
--   run:<root><first>:hashes    their hashes, as one plain string. Only a prompt that leaves the run halfway reads it
--   leased:<tenant>             {epoch, by_model}
--
-- A run's `segments` are LeaseSegments, each {stop, writers, ttl, expires_ms}. So are its snapshots, in order.

local leases = {}

local function hash_at(hashes, index)
  return string.sub(hashes, index * WIDTH + 1, (index + 1) * WIDTH)
end

-- Finds by bisection for how many of 0 .. count - 1 the test holds. Those must come first.
local function leading(count, test)
  local low, high = 0, count
  while low < high do
    local middle = math.floor((low + high) / 2)
    if test(middle) then low = middle + 1 else high = middle end
  end
  return low
end

-- Runs

local function run_field(hashes, index)
  return 'run:' .. hash_at(hashes, 0) .. hash_at(hashes, index)
end

local function stop_of(run)
  local last = run.segments[#run.segments]
  return last and last[1] or run.start
end

local function extend(run, stop, writers, ttl, expires_ms)
  if stop <= stop_of(run) then return end
  local last = run.segments[#run.segments]
  if last and last[2] == writers and last[3] == ttl and last[4] == expires_ms then
    last[1] = stop
  else
    table.insert(run.segments, {stop, writers, ttl, expires_ms})
  end
end

local function change_on(path, start, stop, alter)
  for _, step in ipairs(path) do
    local run = step.run
    local before, own_start = run.segments, run.start
    run.segments = {}
    for _, segment in ipairs(before) do
      local low, high = math.max(own_start, start), math.min(segment[1], stop, step.stop)
      if low < high then
        extend(run, low, unpack(segment, 2))
        extend(run, high, alter(unpack(segment, 2)))
      end
      extend(run, unpack(segment))
      own_start = segment[1]
    end
  end
end

local function walk(prefix)
  local path, matched, hashes = {}, 0, prefix.block_hashes
  while matched * WIDTH < #hashes do
    local field, first = run_field(hashes, matched), matched
    local run = get(field)
    if not run then break end
    matched = first + run.length
    if hash_at(hashes, matched - 1) ~= run.last_hash then  -- a hash stands for all the blocks before it too
      local own = get(field .. ':hashes', as_is)
      matched = first + leading(run.length, function(index)
        return hash_at(own, index) == hash_at(hashes, first + index)
      end)
    end
    path[#path + 1] = {field = field, run = run, stop = (matched - 1) * prefix.block_size}
  end
  return path, matched
end

local function tokens_of(prefix)
  return (#prefix.block_hashes / WIDTH - 1) * prefix.block_size
end

local function grow(prefix)
  leases.purge(prefix.tenant_id, prefix.epoch)
  local path, matched = walk(prefix)
  local rest, last = string.sub(prefix.block_hashes, matched * WIDTH + 1), path[#path]
  if rest == '' then return path end
  if not last or stop_of(last.run) > last.stop then
    local run = {
      start = last and last.stop or 0, length = 0, segments = {}, messages = '',
      tenant_id = prefix.tenant_id, epoch = prefix.epoch, model = prefix.model,
      needed_until_ms = 0, pins = 0, counted = 0,
    }
    last = {field = run_field(prefix.block_hashes, matched), run = run}
    table.insert(path, last)
    set_head('runs', head.runs + 1)
  end
  local run, field = last.run, last.field .. ':hashes'
  set(field, run.length > 0 and get(field, as_is) .. rest or rest, as_is)
  run.length, run.last_hash, last.stop = run.length + #rest / WIDTH, string.sub(rest, -WIDTH), tokens_of(prefix)
  extend(run, last.stop, 0, 0, 0)
  return path
end

local function known_messages(prefix, path)
  local known = {}
  for index, step in ipairs(path) do known[index] = step.run.messages end
  known = table.concat(known)
  return leading(#prefix.messages / WIDTH, function(index)
    return string.find(known, hash_at(prefix.messages, index), 1, true)
  end)
end

-- Snapshots

local function is_remembered(snapshot)
  return snapshot[2] > 0 or snapshot[4] + REMEMBERED_MS > now
end

local function snapshots_on(path)
  local found = {}
  for _, step in ipairs(path) do
    for _, snapshot in ipairs(step.run.snapshots or {}) do
      if snapshot[1] <= step.stop and is_remembered(snapshot) then table.insert(found, snapshot) end
    end
  end
  return found
end

-- Changes a snapshot by replacing its entry, because an answer of this batch may hold the old one.
local function change_snapshot(prefix, path, offset, alter)
  local run = path[leading(#path, function(index) return path[index + 1].stop < offset end) + 1].run
  local own = run.snapshots or {}
  local at = leading(#own, function(index) return own[index + 1][1] < offset end) + 1
  if not own[at] or own[at][1] ~= offset then table.insert(own, at, {offset, 0, 0, 0}) end
  own[at] = {offset, alter(unpack(is_remembered(own[at]) and own[at] or {offset, 0, 0, 0}, 2))}
  run.snapshots, run.snapshot_tokens = own, math.max(run.snapshot_tokens or 0, prefix.snapshot_tokens)
end

-- Quotas

local function tenant_of(tenant_id)
  return get('leased:' .. tenant_id) or {epoch = 0, by_model = {}}
end

-- Puts the quotas right, and notes when that next changes by itself.
local function recount(field, run)
  local counted, start = 0, run.start
  local due_ms = (run.pins > 0 and now or run.needed_until_ms) + REMEMBERED_MS
  local function count(tokens, writers, expires_ms)
    if writers > 0 or expires_ms > now then counted = counted + tokens end
    if expires_ms > now then due_ms = math.min(due_ms, expires_ms) end
  end
  for _, segment in ipairs(run.segments) do
    count(segment[1] - start, segment[2], segment[4])
    start = segment[1]
  end
  if run.snapshots then
    run.snapshots = snapshots_on({{run = run, stop = math.huge}})
    for _, snapshot in ipairs(run.snapshots) do count(run.snapshot_tokens, snapshot[2], snapshot[4]) end
  end
  local tenant = tenant_of(run.tenant_id)
  if run.epoch == tenant.epoch and counted ~= run.counted then
    tenant.by_model[run.model] = (tenant.by_model[run.model] or 0) + counted - run.counted
    set('leased:' .. run.tenant_id, tenant)
  end
  run.counted = counted
  if due_ms <= now then
    due[field] = false
    set(field, false)
    set(field .. ':hashes', false)
    set_head('runs', head.runs - 1)
    return
  end
  if not run.due_ms or due_ms < run.due_ms then  -- a renewal leaves it due too early, which does no harm
    run.due_ms, due[field] = due_ms, due_ms
    set_head('runs_due_ms', math.min(head.runs_due_ms or due_ms, due_ms))
  end
  set(field, run)
end

-- Coverage

local function coverage_of(prefix)
  leases.purge(prefix.tenant_id, prefix.epoch)
  local path, segments = walk(prefix), {}
  for _, step in ipairs(path) do
    local start = step.run.start
    for _, segment in ipairs(step.run.segments) do
      if start >= step.stop then break end
      table.insert(segments, {math.min(segment[1], step.stop), unpack(segment, 2)})
      start = segment[1]
    end
  end
  local last, own, total = path[#path], tenant_of(prefix.tenant_id).by_model, 0
  local forks = last ~= nil and last.stop < stop_of(last.run) and last.run.needed_until_ms > now
  for _, tokens in pairs(own) do total = total + tokens end
  local leased = {total, own[prefix.model] or 0}
  local snapshots = prefix.snapshot_tokens > 0 and snapshots_on(path) or {}
  return {segments, forks, known_messages(prefix, path), leased, snapshots}
end

local function may_write(pending, coverage, most_before)
  local segments, leased, start = coverage[1], coverage[4], 0
  for index, most in ipairs(most_before) do
    if leased[index] > most then return false end
  end
  for _, offset in ipairs(pending.snapshots) do
    for _, snapshot in ipairs(coverage[5]) do
      if snapshot[1] == offset and snapshot[2] > 0 then return false end
    end
  end
  if #pending.snapshots > 0 then return true end
  for _, segment in ipairs(segments) do
    if segment[2] > 0 and start < tokens_of(pending.prefix) and segment[1] > pending.start then return false end
    start = segment[1]
  end
  return true
end

-- Operations

function leases.advance()
  local later = redis.call('ZRANGEBYSCORE', DUE, string.format('(%d', now), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
  set_head('runs_due_ms', tonumber(later[2] or ''))
  for _, field in ipairs(redis.call('ZRANGEBYSCORE', DUE, '-inf', now)) do
    local run = get(field)
    run.due_ms = nil
    recount(field, run)
  end
end

function leases.restored()
  if is_closed() then return {'closed'} end
  set_head('has_leases', true)
  return {'granted'}
end

-- All after `prefix` are given only with a hold that is to be taken.
function leases.find(prefix, id, packed, most_before)
  if is_closed() or not head.has_leases then return {'closed'} end
  local coverage, holds = coverage_of(prefix), id and require('holds')
  local fits = not id or may_write(holds.decode(packed).pending, coverage, most_before)
  if id and fits then holds.put(id, packed) end
  return {fits and 'granted' or 'refused', {}, {}, {}, {}, coverage}
end

function leases.move(pending, sign)
  local path = grow(pending.prefix)
  local function moved(writers, ...) return writers + sign, ... end
  change_on(path, pending.start, math.huge, moved)
  for _, offset in ipairs(pending.snapshots) do change_snapshot(pending.prefix, path, offset, moved) end
  for _, step in ipairs(path) do
    step.run.pins = step.run.pins + sign
    recount(step.field, step.run)
  end
end

function leases.grant(prefix, spans)
  local path, latest_ms = grow(prefix), 0
  for _, span in ipairs(spans) do
    local start, stop, new_ttl, new_expires_ms = unpack(span)
    latest_ms = math.max(latest_ms, new_expires_ms)
    local function leased(writers, ttl, expires_ms)
      local is_later = new_expires_ms > expires_ms or (new_expires_ms == expires_ms and new_ttl > ttl)
      if is_later then return writers, new_ttl, new_expires_ms end
      return writers, ttl, expires_ms
    end
    change_on(path, start == stop and 0 or start, stop, leased)
    if start == stop then change_snapshot(prefix, path, stop, leased) end
  end
  local last = path[#path].run
  last.messages = last.messages .. string.sub(prefix.messages, known_messages(prefix, path) * WIDTH + 1)
  for _, step in ipairs(path) do
    step.run.needed_until_ms = math.max(step.run.needed_until_ms, latest_ms)
    recount(step.field, step.run)
  end
end

-- Stops counting a tenant's leases from before `epoch`. Nothing reaches them, so they just expire.
function leases.purge(tenant_id, epoch)
  if epoch <= tenant_of(tenant_id).epoch then return end
  set('leased:' .. tenant_id, {epoch = epoch, by_model = {}})
end

return leases
