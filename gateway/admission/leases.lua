-- The leases. It is the twin of memory_leases.py and of the tree under that: change them together.
--
-- Its fields:
--   run:<root><first>     blocks that follow one another, by the fingerprints of their space and of their first
--   runs                  how many there are
--   leased:<tenant>       {epoch, by_model}
--
-- A run's `stretches` are its LeaseSegments, each {stop, writers, ttl, expires_ms}. So are its snapshots, in order.
-- A `trail` is a string of block hashes. Both names are stored in Redis, so a new one needs a new STATE_VERSION.

local leases = {}

local function fingerprint_at(trail, index)
  return string.sub(trail, index * WIDTH + 1, (index + 1) * WIDTH)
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

local function run_field(trail, index)
  return 'run:' .. fingerprint_at(trail, 0) .. fingerprint_at(trail, index)
end

local function stop_of(run)
  local last = run.stretches[#run.stretches]
  return last and last[1] or run.start
end

local function extend(run, stop, writers, ttl, expires_ms)
  if stop <= stop_of(run) then return end
  local last = run.stretches[#run.stretches]
  if last and last[2] == writers and last[3] == ttl and last[4] == expires_ms then
    last[1] = stop
  else
    table.insert(run.stretches, {stop, writers, ttl, expires_ms})
  end
end

local function change_on(path, start, stop, alter)
  for _, step in ipairs(path) do
    local run = step.run
    local before, own_start = run.stretches, run.start
    run.stretches = {}
    for _, stretch in ipairs(before) do
      local low, high = math.max(own_start, start), math.min(stretch[1], stop, step.stop)
      if low < high then
        extend(run, low, unpack(stretch, 2))
        extend(run, high, alter(unpack(stretch, 2)))
      end
      extend(run, unpack(stretch))
      own_start = stretch[1]
    end
  end
end

local function walk(prefix)
  local path, matched, trail = {}, 0, prefix.trail
  while get(run_field(trail, matched)) do
    local field, first = run_field(trail, matched), matched
    local run = get(field)
    matched = first + leading(#run.trail / WIDTH, function(index)
      return fingerprint_at(run.trail, index) == fingerprint_at(trail, first + index)
    end)
    table.insert(path, {field = field, run = run, stop = (matched - 1) * prefix.block_size})
  end
  return path, matched
end

local function tokens_of(prefix)
  return (#prefix.trail / WIDTH - 1) * prefix.block_size
end

local function grow(prefix)
  leases.purge(prefix.tenant_id, prefix.epoch)
  local path, matched = walk(prefix)
  local rest, last = string.sub(prefix.trail, matched * WIDTH + 1), path[#path]
  if rest == '' then return path end
  if not last or stop_of(last.run) > last.stop then
    local run = {
      start = last and last.stop or 0, trail = '', stretches = {}, messages = '',
      tenant_id = prefix.tenant_id, epoch = prefix.epoch, model = prefix.model,
      needed_until_ms = 0, pins = 0, counted = 0,
    }
    last = {field = run_field(prefix.trail, matched), run = run}
    table.insert(path, last)
    set('runs', (get('runs') or 0) + 1)
  end
  last.run.trail, last.stop = last.run.trail .. rest, tokens_of(prefix)
  extend(last.run, last.stop, 0, 0, 0)
  return path
end

local function known_messages(prefix, path)
  local known = {}
  for index, step in ipairs(path) do known[index] = step.run.messages end
  known = table.concat(known)
  return leading(#prefix.messages / WIDTH, function(index)
    return string.find(known, fingerprint_at(prefix.messages, index), 1, true)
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
  for _, stretch in ipairs(run.stretches) do
    count(stretch[1] - start, stretch[2], stretch[4])
    start = stretch[1]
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
  run.counted, due[field] = counted, due_ms > now and due_ms
  set(field, due_ms > now and run)
  if due_ms <= now then set('runs', get('runs') - 1) end
end

-- Operations

function leases.advance()
  for _, field in ipairs(redis.call('ZRANGEBYSCORE', DUE, '-inf', now)) do recount(field, get(field)) end
end

function leases.find(prefix)
  leases.purge(prefix.tenant_id, prefix.epoch)
  local path, stretches = walk(prefix), {}
  for _, step in ipairs(path) do
    local start = step.run.start
    for _, stretch in ipairs(step.run.stretches) do
      if start >= step.stop then break end
      table.insert(stretches, {math.min(stretch[1], step.stop), unpack(stretch, 2)})
      start = stretch[1]
    end
  end
  local last, own, total = path[#path], tenant_of(prefix.tenant_id).by_model, 0
  local forks = last ~= nil and last.stop < stop_of(last.run) and last.run.needed_until_ms > now
  for _, tokens in pairs(own) do total = total + tokens end
  local leased = {total, own[prefix.model] or 0}
  local snapshots = prefix.snapshot_tokens > 0 and snapshots_on(path) or {}
  return {stretches, forks, known_messages(prefix, path), leased, snapshots}
end

function leases.may_write(pending, coverage, most_before)
  local stretches, leased, start = coverage[1], coverage[4], 0
  for index, most in ipairs(most_before) do
    if leased[index] > most then return false end
  end
  for _, offset in ipairs(pending.snapshots) do
    for _, snapshot in ipairs(coverage[5]) do
      if snapshot[1] == offset and snapshot[2] > 0 then return false end
    end
  end
  if #pending.snapshots > 0 then return true end
  for _, stretch in ipairs(stretches) do
    if stretch[2] > 0 and start < tokens_of(pending.prefix) and stretch[1] > pending.start then return false end
    start = stretch[1]
  end
  return true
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

function leases.grant(grant)
  local path, latest_ms = grow(grant.prefix), 0
  for _, span in ipairs(grant.spans) do
    local start, stop, new_ttl, new_expires_ms = unpack(span)
    latest_ms = math.max(latest_ms, new_expires_ms)
    local function leased(writers, ttl, expires_ms)
      local is_later = new_expires_ms > expires_ms or (new_expires_ms == expires_ms and new_ttl > ttl)
      if is_later then return writers, new_ttl, new_expires_ms end
      return writers, ttl, expires_ms
    end
    change_on(path, start == stop and 0 or start, stop, leased)
    if start == stop then change_snapshot(grant.prefix, path, stop, leased) end
  end
  local last = path[#path].run
  last.messages = last.messages .. string.sub(grant.prefix.messages, known_messages(grant.prefix, path) * WIDTH + 1)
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
