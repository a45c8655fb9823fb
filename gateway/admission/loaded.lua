-- The totals that are loaded on demand. It is the twin of memory_loaded.py: change both together.
--
-- Its fields:
--   loaded            {epoch, first, next}: the epoch, and the numbers that the queue runs between
--   loaded:<name>     {spent, epoch, generation, used_ms, is_known, watchers}
--   queued:<number>   {name, queued_ms}, one for each total, oldest first

local loaded = {}

local function load_queue()
  return get('loaded') or {epoch = 0, first = 0, next = 0}
end

local function queue_field(number)
  return string.format('queued:%d', number)
end

local function enqueue(name)
  local queue = load_queue()
  set(queue_field(queue.next), {name, now})
  queue.next = queue.next + 1
  set('loaded', queue)
end

local function current(name, generation)
  local total = get('loaded:' .. name)
  return total and total.epoch == load_queue().epoch and total.generation >= (generation or 0) and total
end

function loaded.watch(name, generation)
  if not get('loaded:' .. name) then enqueue(name) end
  local total = current(name, generation)
    or {spent = ZERO, epoch = load_queue().epoch, generation = generation, watchers = {}}
  total.used_ms, total.watchers[me] = now, true
  set('loaded:' .. name, total)
end

function loaded.raise(name, spent)
  local total = current(name)
  if total and exceeds(spent, total.spent) then
    total.spent = spent
    set('loaded:' .. name, total)
  end
end

function loaded.load(name, spent)
  local total = current(name)
  if total and total.watchers[me] then
    total.is_known, total.watchers[me] = true, nil
    set('loaded:' .. name, total)
    loaded.raise(name, spent)
  end
end

function loaded.use(name, generation)
  local total = current(name, generation)
  if not (total and total.is_known) then return false end
  total.used_ms = now
  set('loaded:' .. name, total)
  return true
end

function loaded.spent(name)
  return current(name).spent
end

function loaded.distrust_all()
  local queue = get('loaded')
  if queue then
    queue.epoch = queue.epoch + 1
    set('loaded', queue)
  end
end

function loaded.drop_idle()
  local queue = get('loaded')
  for _ = 1, queue and DROPPED_AT_ONCE + #batch.operations or 0 do
    if queue.first == queue.next then return end
    local field, is_full = queue_field(queue.first), queue.next - queue.first > MOST_LOADED
    local name, queued_ms = unpack(get(field))
    if queued_ms + IDLE_MS > now and not is_full then return end
    set(field, false)
    queue.first = queue.first + 1
    set('loaded', queue)
    if is_full or get('loaded:' .. name).used_ms + IDLE_MS <= now then
      set('loaded:' .. name, false)
    else
      enqueue(name)
    end
  end
end
