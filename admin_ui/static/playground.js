// Each turn sends the earlier images again, and the console takes bodies of 4 MiB.
const MOST_IMAGE_BYTES = 512 * 1024;
const LONGEST_IMAGE_SIDE = 1536;

const { form, keep, keepTyped, kept, post, refusesOtherChoice, showBill, showProblem } = playground;
const { message, image, send, stop, clear } = form.elements;
const log = form.querySelector(".turns");
const storedAs = `conversation of ${form.dataset.tenant}`;

// Each turn that was admitted: its `text`, any `picture`, the `reply` so far, and its `requestId`.
let conversation = kept(storedAs) ?? [];
let running = null;

for (const turn of conversation) showEnd(turn, showTurn(turn));
addEventListener("pagehide", () => running && keep(storedAs, conversation));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!refusesOtherChoice() && !running && message.value.trim()) takeTurn(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => running?.abort());
clear.addEventListener("click", () => {
  running?.abort();
  conversation = [];
  keep(storedAs, conversation);
  log.replaceChildren();
  showProblem("");
});

async function takeTurn(text) {
  const turns = conversation; // Clear may replace it meanwhile
  const turn = { text, reply: "", isMarked: Boolean(form.elements.breakpoint?.value) };
  const shown = showTurn(turn);
  message.value = "";
  showProblem("");
  setRunning(new AbortController(), shown.answered);
  try {
    if (image?.files.length) turn.picture = await attach(image.files[0], shown.asked);
    const response = await ask([...turns.filter((one) => one.reply), turn]);
    turn.requestId = response.headers.get("x-request-id");
    turns.push(turn);
    keepTyped();
    // Only now can it be stopped. Sooner, it might be billed under an id that we never learn.
    const body = response.body.pipeThrough(new TextDecoderStream(), { signal: running.signal });
    for await (const event of eventsOf(body)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices[0]?.delta;
      const piece = (delta?.reasoning_content ?? "") + (delta?.content ?? "");
      turn.reply += piece;
      shown.answered.firstElementChild.append(piece);
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    showProblem(error.name === "AbortError" ? "" : error.message);
  }
  if (!turn.reply) message.value ||= text;
  else if (image) image.value = "";
  setRunning(null, shown.answered);
  keepTyped();
  keep(storedAs, conversation);
  if (turn.requestId) await showEnd(turn, shown);
  else for (const element of Object.values(shown)) element.remove();
}

function messagesOf({ text, picture, reply }) {
  const parts = picture && [
    { type: "image_url", image_url: { url: picture.url } },
    { type: "text", text },
  ];
  return [{ role: "user", content: parts ?? text }, ...(reply ? [{ role: "assistant", content: reply }] : [])];
}

async function ask(turns) {
  const { system, breakpoint, ttl, max_tokens, temperature } = form.elements;
  const messages = turns.flatMap(messagesOf);
  if (system.value.trim()) messages.unshift({ role: "system", content: system.value });
  if (breakpoint?.value) {
    const index = breakpoint.value === "system" ? 0 : messages.length - 1;
    if (breakpoint.value === "system" && messages[0].role !== "system") {
      throw new Error("The breakpoint is after the system prompt, which is empty.");
    }
    messages[index] = { ...messages[index], cache_control: { type: "ephemeral", ttl: ttl.value } };
  }
  const fields = {
    messages,
    stream: true,
    max_tokens: max_tokens.valueAsNumber,
    temperature: temperature.valueAsNumber,
    prompt_cache_options: { mode: "explicit" }, // only the chosen breakpoint buys a lease
  };
  return post(fields);
}

// Shows the image in its turn, and returns its name and data. A large one is scaled down.
async function attach(file, place) {
  const canvas = await draw(file, place);
  const url = file.size > MOST_IMAGE_BYTES ? canvas.toDataURL("image/jpeg", 0.85) : await dataUrlOf(file);
  return { name: file.name, url };
}

async function draw(file, place) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const scale = Math.min(1, LONGEST_IMAGE_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height, role: "img", ariaLabel: file.name });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return place.appendChild(canvas);
}

// The page's policy lets it neither show nor fetch a data URL.
function fileOf({ name, url }) {
  return new File([Uint8Array.from(atob(url.split(",")[1]), (one) => one.charCodeAt(0))], name);
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function* eventsOf(body) {
  const reader = body.getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    yield* events
      .filter((one) => one.startsWith("data: {"))
      .map((one) => JSON.parse(one.slice("data: ".length)));
  }
}

function showTurn({ text, picture, reply, isMarked }) {
  const [asked, answered] = [addTurn("user", text), addTurn("assistant", reply)];
  answered.classList.toggle("marked", isMarked);
  if (picture) draw(fileOf(picture), asked);
  return { asked, answered };
}

async function showEnd({ reply, requestId }, { answered }) {
  const note = { className: "hint", textContent: "It ended with no text, so later turns leave it out." };
  if (!reply) answered.append(Object.assign(document.createElement("div"), note));
  await showBill(answered, requestId);
  log.scrollTop = log.scrollHeight;
}

function addTurn(role, text) {
  const turn = Object.assign(document.createElement("div"), { className: `turn ${role}` });
  turn.append(Object.assign(document.createElement("p"), { textContent: text, dir: "auto" }));
  return log.appendChild(turn);
}

function setRunning(controller, turn) {
  running = controller;
  turn.ariaBusy = String(Boolean(running));
  if ([send, stop].includes(document.activeElement)) message.focus();
  send.hidden = Boolean(running);
  stop.hidden = !running;
}
