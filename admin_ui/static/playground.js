// Each turn sends the earlier images again, and the console takes bodies of 4 MiB.
const MOST_IMAGE_BYTES = 512 * 1024;
const LONGEST_IMAGE_SIDE = 1536;

const { form, post, refusesOtherChoice, showBill, showProblem } = playground;
const { message, image, send, stop, clear } = form.elements;
const log = form.querySelector(".turns");

let conversation = [];
let running = null;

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
  log.replaceChildren();
  showProblem("");
});

async function takeTurn(text) {
  const turns = conversation; // Clear may replace it meanwhile
  const question = { role: "user", content: text };
  const asked = addTurn("user", text);
  const answered = addTurn("assistant", "");
  const reply = answered.firstElementChild;
  let requestId = null;
  answered.classList.toggle("marked", Boolean(form.elements.breakpoint?.value));
  message.value = "";
  showProblem("");
  setRunning(new AbortController(), answered);
  try {
    if (image?.files.length) question.content = [await attach(image.files[0], asked), { type: "text", text }];
    const response = await ask([...turns, question]);
    requestId = response.headers.get("x-request-id");
    for await (const event of eventsOf(response)) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices[0]?.delta;
      reply.append(delta?.reasoning_content ?? "", delta?.content ?? "");
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    showProblem(error.name === "AbortError" ? "" : error.message);
  }
  if (requestId) {
    turns.push(question, { role: "assistant", content: reply.textContent });
    if (image) image.value = "";
  } else {
    asked.remove();
    answered.remove();
    message.value ||= text;
  }
  setRunning(null, answered);
  if (requestId) await showBill(answered, requestId);
  log.scrollTop = log.scrollHeight;
}

async function ask(turns) {
  const { system, breakpoint, ttl, max_tokens, temperature } = form.elements;
  const messages = system.value.trim() ? [{ role: "system", content: system.value }, ...turns] : turns;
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
  return post(fields, running.signal);
}

// Shows the image in its turn, and returns it as a part of a message. A large one is scaled down.
async function attach(file, turn) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const scale = Math.min(1, LONGEST_IMAGE_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height, role: "img", ariaLabel: file.name });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  turn.append(canvas);
  const url = file.size > MOST_IMAGE_BYTES ? canvas.toDataURL("image/jpeg", 0.85) : await dataUrlOf(file);
  return { type: "image_url", image_url: { url } };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    yield* events
      .filter((one) => one.startsWith("data: {"))
      .map((one) => JSON.parse(one.slice("data: ".length)));
  }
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
