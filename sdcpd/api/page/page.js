// Text from the model or the server only ever goes in as text nodes, never as markup.
const $ = (id) => document.getElementById(id);
const STATUS_PERIOD_MS = 1500;
const SMOOTHING_ROUNDS = 8;

let messages = [];
let running = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  $("key-form").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", part; !(part = await reader.read()).done; ) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(5));
  }
}

function plot(name, values, top, label) {
  const chart = $(`${name}-chart`);
  const { width, height } = chart.getBoundingClientRect();
  const point = (value, i) => `${(i * width) / Math.max(1, values.length - 1)},${height - (value / top) * (height - 12)}`;
  const [line, scale] = ["polyline", "text"].map((tag) => document.createElementNS(chart.namespaceURI, tag));
  line.setAttribute("points", values.map(point).join(" "));
  scale.setAttribute("y", 9);
  scale.textContent = values.length ? top : "";
  chart.replaceChildren(line, scale);
  $(name).value = values.length ? label : "";
}

// Each of `rounds` holds running totals.
function drawCharts(rounds) {
  const ratio = (top, bottom, first, last) => (last[top] - first[top]) / (last[bottom] - first[bottom]) || 0;
  const series = (top, bottom, span) =>
    rounds.slice(1).map((last, i) => ratio(top, bottom, rounds[Math.max(0, i + 1 - span)], last));
  const whole = (top, bottom) => (rounds.length ? ratio(top, bottom, rounds[0], rounds.at(-1)) : 0);
  const highest = (values) => Math.ceil(values.reduce((a, b) => Math.max(a, b), 1));
  const speeds = series("tokens", "seconds", SMOOTHING_ROUNDS).map((v) => (isFinite(v) ? v : 0));
  const shares = series("accepted", "drafted", SMOOTHING_ROUNDS).map((share) => 100 * share);
  const lengths = series("drafted", "index", 1);
  plot("speed", speeds, highest(speeds), whole("tokens", "seconds").toFixed(1));
  plot("acceptance", shares, 100, `${Math.round(100 * whole("accepted", "drafted"))}%`);
  plot("length", lengths, highest(lengths), whole("drafted", "index").toFixed(1));
}

async function ask(question) {
  const turn = { role: "user", content: question };
  const [thought, answer, note] = ["thought", "answer", "note"].map((kind) => element("p", kind));
  $("hint")?.remove();
  $("turns").append(element("p", "user", question), thought, answer, note);
  const history = messages;
  const body = { model: $("model").value, messages: [...history, turn], temperature: 0.7, stream: true, token_origins: true };
  const rounds = [];
  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const { delta, token_origins: origins } = event.choices[0];
      const isAtEnd = $("turns").scrollHeight - $("turns").scrollTop < $("turns").clientHeight + 60;
      thought.append(delta.reasoning_content ?? "");
      const coloured = origins.tokens.map((token) => token.text).join("");
      answer.append(...origins.tokens.map((token) => element("span", token.origin, token.text)));
      answer.append((delta.content ?? "").slice(coloured.length));
      if (origins.tokens.length) {
        const tokens = (rounds.at(-1)?.tokens ?? 0) + origins.tokens.length;
        rounds.push({ index: rounds.length, seconds: performance.now() / 1000, tokens, drafted: origins.draft_n, accepted: origins.draft_n_accepted });
        drawCharts(rounds);
      }
      if (event.timings) {
        const { predicted_n: count, prompt_ms: waited, cache_n: cached } = event.timings;
        note.textContent = `${count} tokens; the first after ${(waited / 1000).toFixed(2)} s, with ${cached} of the prompt cached`;
      }
      if (isAtEnd) $("turns").scrollTop = $("turns").scrollHeight;
    }
    if (!note.textContent) throw new Error("The connection broke before the answer ended.");
  } catch (error) {
    if (error.name !== "AbortError") note.replaceChildren(element("span", "bad", error.message));
    if (!answer.textContent) $("question").value ||= question;
  }
  if (answer.textContent) history.push(turn, { role: "assistant", content: answer.textContent });
  running = null;
  $("send").textContent = "Send";
}

const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`);
const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));
const state = (text, isGood) => element("span", isGood ? "good" : "bad", text);

function instanceRow(instance) {
  const facts = [
    instance.kernels,
    instance.load !== undefined && `load ${instance.load}%`,
    instance.acceptance && `${Math.round(100 * instance.acceptance)}% accepted`,
    instance.restarts && `${instance.restarts} restarts`,
  ];
  const name = instance.role === "router" ? instance.uri : (instance.model ?? instance.uri).split("/").at(-1);
  return row(instance.role, state(instance.state, instance.state === "ready"), `${name}\n${facts.filter(Boolean).join(", ")}`.trim());
}

function tierRow([name, tier]) {
  const meter = Object.assign(document.createElement("meter"), { value: tier.bytes / (tier.budget_bytes || 1) });
  return row(name, meter, `${size(tier.bytes)} of ${size(tier.budget_bytes)}`, `${tier.hits} hits`);
}

async function refresh() {
  try {
    const status = await (await call("status")).json();
    const { active, queued } = status.sessions;
    $("health").replaceChildren(state(status.status, status.status === "ok"), ` · ${active} active, ${queued} queued`);
    $("instances").replaceChildren(...status.instances.map(instanceRow));
    $("tiers").replaceChildren(...Object.entries(status.cache).map(tierRow));
    if (!$("model").length) {
      const { data } = await (await call("v1/models")).json();
      $("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === status.model)));
    }
  } catch (error) {
    $("health").replaceChildren(state(error instanceof TypeError ? "The daemon does not answer." : error.message, false));
  }
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const question = $("question").value.trim();
  $("question").value = "";
  if (question) ask(question);
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
};
$("new").onclick = () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  drawCharts([]);
};
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  refresh();
};
refresh();
setInterval(() => document.hidden || refresh(), STATUS_PERIOD_MS);
