-- The totals that are loaded on demand. It is the twin of memory_loaded.py: change both together.
--
-- Its fields:
--   loaded            {epoch, first, next}: the epoch, and the numbers that the queue runs between
--   loaded:<name>     {spent, epoch, generation, used_ms, is_known, watchers}
--   queued:<number>   {name, queued_ms}, one for each total, oldest first

local money = require('money')
local loaded = {}

local function load_queue()
  return get('loaded') or {epoch = 0, first = 0, next = 0}
end

local function queue_field(number)
  return string.format('queued:%d', number)
end

local function save_queue(queue)
  local oldest = queue.first < queue.next and get(queue_field(queue.first))
  set('loaded', queue)
  set_head('loaded_due_ms', queue.next - queue.first > MOST_LOADED and 0 or oldest and oldest[2] + IDLE_MS)
end

local function enqueue(name)
  local queue = load_queue()
  set(queue_field(queue.next), {name, now})
  queue.next = queue.next + 1
  save_queue(queue)
end

local function current(name, generation)
  local total = get('loaded:' .. name)
  return total and total.epoch == load_queue().epoch and total.generation >= (generation or 0) and total
end

function loaded.watch(name, generation)
  if not get('loaded:' .. name) then enqueue(name) end
  local total = current(name, generation)
    or {spent = money.ZERO, epoch = load_queue().epoch, generation = generation, watchers = {}}
  total.used_ms, total.watchers[me] = now, true
  set('loaded:' .. name, total)
end

function loaded.raise(name, spent)
  local total = current(name)
  if total and money.exceeds(spent, total.spent) then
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

-- Takes pairs of a name and a generation. Returns what was spent by name, or nothing if any is not known.
function loaded.use(generations)
  local spent = {}
  for _, pair in ipairs(generations) do
    local total = current(unpack(pair))
    if not (total and total.is_known) then return end
    total.used_ms, spent[pair[1]] = now, total.spent
    set('loaded:' .. pair[1], total)
  end
  return spent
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
  for _ = 1, DROPPED_AT_ONCE + #operations do
    if not head.loaded_due_ms or head.loaded_due_ms > now then return end
    local field, is_full = queue_field(queue.first), queue.next - queue.first > MOST_LOADED
    local name = get(field)[1]
    set(field, false)
    queue.first = queue.first + 1
    save_queue(queue)
    if is_full or get('loaded:' .. name).used_ms + IDLE_MS <= now then
      set('loaded:' .. name, false)
    else
      enqueue(name)
    end
  end
end

return loaded
