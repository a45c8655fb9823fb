-- Applies one OperationBatch of operations.py. It is the twin of memory.py: change both together.
--
-- Its fields:
--   workers               {id: {serial, seen_ms}}
--   history               present once the rates have been rebuilt
--   restored              present once the leases have
--   hold:<worker>:<id>    a Hold
--   spent:<name>          Digits
--   taken:<name>          what the holds have taken: Digits of money, or a number of slots or tokens
--   window:<name>         {latest_ms, count, latest_ms, count, ...}, a pair for each second, oldest first
--   owed:<name>           what went past a rate's limit, and has yet to be in its window. See window.py

local AWAITED = -1

-- Rates

local function total_of(window)
  local total = 0
  for place = 2, #window, 2 do total = total + window[place] end
  return total
end

local function insert(window, amount, at_ms)
  local place, second = #window - 1, math.floor(at_ms / 1000)
  while place > 0 and math.floor(window[place] / 1000) > second do place = place - 2 end
  if place > 0 and math.floor(window[place] / 1000) == second then
    window[place], window[place + 1] = math.max(window[place], at_ms), window[place + 1] + amount
  else
    table.insert(window, place + 2, amount)
    table.insert(window, place + 2, at_ms)
  end
end

local function save_window(name, window, owed)
  set('window:' .. name, window)
  if owed ~= (get('owed:' .. name) or 0) then set('owed:' .. name, owed > 0 and owed) end
end

local function live_window(name)
  local window, owed = get('window:' .. name) or {}, get('owed:' .. name) or 0
  local was_owing = owed > 0
  if was_owing then  -- whole minutes at once, since there may be very many
    local total, idle_ms = total_of(window), math.max(now - window[#window - 1], 0)
    local minutes = math.min(math.floor(owed / total), math.floor(idle_ms / WINDOW_MS))
    owed = owed - minutes * total
    for place = 1, #window, 2 do window[place] = window[place] + minutes * WINDOW_MS end
  end
  while window[1] and window[1] + WINDOW_MS <= now do
    local latest_ms = table.remove(window, 1)
    local repaid = math.min(table.remove(window, 1), owed)
    owed = owed - repaid
    if repaid > 0 then insert(window, repaid, latest_ms + WINDOW_MS) end
  end
  if was_owing then save_window(name, window, owed) end
  return window, owed
end

local function count(name, amount, at_ms, limit)
  local window, owed = live_window(name)
  if limit then
    owed = owed + amount
    amount = math.max(math.min(owed, limit - total_of(window)), 0)
    owed = owed - amount
  end
  if amount > 0 or not limit then insert(window, amount, at_ms) end
  save_window(name, window, owed)
end

local function wait_to_free(window, total, amount)
  if amount <= 0 then return 0 end
  local minutes, before = math.floor((amount - 1) / total), (amount - 1) % total
  for place = 1, #window, 2 do
    before = before - window[place + 1]
    if before < 0 then return window[place] + (minutes + 1) * WINDOW_MS - now end
  end
end

local function read_rates(rates, needed)
  local readings, fits = {}, true
  for index, rate in ipairs(rates) do
    local window, owed = live_window(rate.name)
    local total = total_of(window)
    local counted = total + owed
    local used = counted + (get('taken:' .. rate.name) or 0)
    local excess, reset_ms = used + needed - rate.limit, wait_to_free(window, total, counted)
    local wait_ms = excess > counted and math.max(WINDOW_MS, reset_ms) or wait_to_free(window, total, excess)
    fits = fits and excess <= 0
    readings[index] = {used, wait_ms, reset_ms}
  end
  return fits, readings
end

local function count_request(hold)
  for _, rate in ipairs(hold.request_rates) do count(rate.name, 1, hold.admitted_ms) end
end

-- Holds

local function move_counts(quotas, amount)
  for _, quota in ipairs(quotas) do
    local taken = (get('taken:' .. quota.name) or 0) + amount
    set('taken:' .. quota.name, taken ~= 0 and taken)
  end
end

local function move(hold, sign)
  for _, cap in ipairs(hold.caps) do
    local taken = add(get('taken:' .. cap.name) or ZERO, hold.amount, sign)
    set('taken:' .. cap.name, taken ~= ZERO and taken)
  end
  move_counts(hold.slots, sign)
  move_counts(hold.token_rates, sign * hold.tokens)
  if hold.pending then leases.move(hold.pending, sign) end
end

local function own(hold_id)
  return 'hold:' .. me .. ':' .. hold_id
end

local function drop(field)
  local hold = get(field)
  if hold then
    move(hold, -1)
    set(field, false)
  end
  return hold
end

local function put(hold)
  drop(own(hold.id))
  set(own(hold.id), hold)
  move(hold, 1)
end

local function release_all(worker_id)
  local prefix, released, cursor = 'hold:' .. worker_id .. ':', {}, '0'
  repeat
    local page = redis.call('HSCAN', STATE, cursor, 'MATCH', prefix .. '*', 'COUNT', 10000)
    cursor = page[1]
    for place = 1, #page[2], 2 do get(page[2][place]) end
  until cursor == '0'
  for field, hold in pairs(fields) do
    if hold and string.sub(field, 1, #prefix) == prefix then released[field] = true end
  end
  for field in pairs(released) do drop(field) end
  return released
end

local function has_totals(hold)
  for _, cap in ipairs(hold.caps) do
    if cap.generation and not loaded.use(cap.name, cap.generation) then return false end
  end
  return true
end

local function afford(hold)
  local committed, fits = {}, true
  for index, cap in ipairs(hold.caps) do
    local spent = cap.generation and loaded.spent(cap.name) or get('spent:' .. cap.name) or ZERO
    committed[index] = add(spent, get('taken:' .. cap.name) or ZERO, 1)
    fits = fits and not exceeds(add(committed[index], hold.amount, 1), cap.limit)
  end
  return fits, committed
end

-- Workers

local workers = get('workers') or {}
set('workers', workers)

local function workers_that(test)
  local names = {}
  for name, worker in pairs(workers) do
    if test(worker) then table.insert(names, name) end
  end
  return names
end

local function awaited()
  return workers_that(function(worker) return worker.serial == AWAITED end)
end

local function recognised()
  local known = workers[me]
  if batch.after > 0 and (not known or (known.serial > AWAITED and known.serial < batch.after)) then
    workers[me] = {}
    for name in pairs(workers) do workers[name] = {serial = AWAITED, seen_ms = now} end
    set('restored', false)
    return batch.join
  end
  if batch.join then return not known or known.serial < batch.serial end
  return known and known.serial == batch.after
end

local function join(joining)
  for _, name in ipairs(joining.roster) do
    workers[name] = workers[name] or {serial = AWAITED, seen_ms = now}
  end
  for _, one in ipairs(get('history') and {} or joining.history) do count(one.name, one.count, one.at_ms) end
  set('history', true)
  if #workers_that(function() return true end) == 1 then set('restored', false) end
  loaded.distrust_all()
  local before = release_all(me)
  for _, hold in ipairs(joining.holds) do
    put(hold)
    if not before[own(hold.id)] then count_request(hold) end
  end
end

-- Operations

local perform = {}

function perform.Admit(operation)
  if #awaited() > 0 then return {'closed'} end
  if not has_totals(operation.hold) then return {'unloaded'} end
  local hold, running = operation.hold, {}
  local fits, committed = afford(hold)
  for index, slot in ipairs(hold.slots) do
    running[index] = get('taken:' .. slot.name) or 0
    fits = fits and running[index] < slot.limit
  end
  local requests_fit, requests = read_rates(hold.request_rates, 1)
  local tokens_fit, tokens = read_rates(hold.token_rates, operation.tokens_needed)
  fits = fits and requests_fit and tokens_fit
  if fits then
    put(hold)
    count_request(hold)
  end
  return {fits and 'granted' or 'refused', committed, running, requests, tokens}
end

function perform.Grow(operation)
  if #awaited() > 0 then return {'closed'} end
  if not has_totals(operation.hold) then return {'unloaded'} end
  local before = drop(own(operation.hold.id))
  local fits, committed = afford(operation.hold)
  if before then put(fits and operation.hold or before) end
  return {before and fits and 'granted' or 'refused', committed}
end

function perform.Move(operation)
  local before = #awaited() == 0 and drop(own(operation.hold.id))
  if not before then return {'closed'} end
  local verdict = perform.Admit({hold = operation.added, tokens_needed = operation.tokens_needed})
  put(verdict[1] == 'granted' and operation.hold or before)
  return verdict
end

function perform.Find(operation)
  if #awaited() > 0 or not get('restored') then return {'closed'} end
  local coverage, hold = leases.find(operation.prefix), operation.hold
  local fits = not hold or leases.may_write(hold.pending, coverage, operation.most_before)
  if hold and fits then put(hold) end
  return {fits and 'granted' or 'refused', {}, {}, {}, {}, coverage}
end

function perform.Restored()
  if #awaited() > 0 then return {'closed'} end
  set('restored', true)
  return {'granted'}
end

perform.Grant = leases.grant

function perform.PurgeLeases(operation)
  leases.purge(operation.tenant_id, operation.epoch)
end

function perform.Amend(operation)
  if get(own(operation.hold.id)) then put(operation.hold) end
end

function perform.Release(operation)
  drop(own(operation.hold_id))
end

function perform.AddToRate(operation)
  count(operation.name, operation.count, operation.at_ms, operation.limit)
end

function perform.RaiseTotals(operation)
  for name, spent in pairs(operation.spent) do
    if exceeds(spent, get('spent:' .. name) or ZERO) then set('spent:' .. name, spent) end
  end
  for name, spent in pairs(operation.on_demand or {}) do loaded.raise(name, spent) end
end

function perform.WatchTotal(operation)
  loaded.watch(operation.name, operation.generation)
end

function perform.LoadTotal(operation)
  loaded.load(operation.name, operation.spent)
end

function perform.ForgetTotals(operation)
  for _, name in ipairs(operation.names) do set('spent:' .. name, false) end
end

function perform.KeepAlive(operation)
  if workers[operation.worker_id] then workers[operation.worker_id].seen_ms = now end
end

function perform.Retire(operation)
  release_all(operation.worker_id)
  loaded.distrust_all()
  workers[operation.worker_id] = nil
  if operation.worker_id ~= me then set('restored', false) end
end

if #workers_that(function(worker) return worker.seen_ms + DEAF_MS > now end) == 0 then
  for _, worker in pairs(workers) do worker.seen_ms = now end
end
if not recognised() then return finish({true}) end
workers[me] = {serial = batch.serial, seen_ms = now}
leases.advance()
loaded.drop_idle()
if batch.join then join(batch.join) end
local verdicts = {}
for _, operation in ipairs(batch.operations) do
  verdicts[#verdicts + 1] = perform[operation.type](operation)
end
local overdue = workers_that(function(worker) return worker.seen_ms + SILENCE_MS <= now end)
return finish({false, verdicts, awaited(), overdue, not get('restored')})
