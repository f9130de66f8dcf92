// Shows what /status says, in the header and the panel.

import { byId, element, patchChildren } from "./dom.js";

const STATE_COLOURS = { ok: "good", ready: "good", failing: "bad", stopping: "bad" };

let lastStatus = null;

export function showStatus(status) {
  const troubled = status.models.filter((model) => ["recovering", "failing"].includes(model.state));
  const details = [
    describeWork(status.sessions),
    status.problem,
    ...troubled.map((model) => `${shortName(model.name)} is ${model.state}`),
  ];
  const text = details.filter(Boolean).map((detail) => ` · ${detail}`);
  patchChildren(byId("health"), [stateLabel(status.status, true), new Text(text.join(""))]);
  lastStatus = status;
  showModelsAndInstances(status, true);
  patchChildren(byId("tiers"), Object.entries(status.cache).map(tierRow));
}

/** What was last known stays in sight, but grey, since it may no longer be true. */
export function showNoStatus(reason) {
  patchChildren(byId("health"), [element("span", "bad", reason)]);
  if (lastStatus) showModelsAndInstances(lastStatus, false);
}

function showModelsAndInstances({ models, instances, default_model: defaultName }, isCurrent) {
  patchChildren(byId("models"), models.map((model) => modelRow(model, model.name === defaultName, isCurrent)));
  patchChildren(byId("instances"), instances.map((instance) => instanceRow(instance, models.length > 1, isCurrent)));
  byId("panel").classList.toggle("stale", !isCurrent);
}

function stateLabel(state, isCurrent) {
  return isCurrent ? element("span", STATE_COLOURS[state] ?? "warning", state) : element("span", "unknown", "unknown");
}

function describeWork({ active, queued }) {
  return `${active} active, ${queued} queued`;
}

function shortName(name) {
  return name.split("/").at(-1);
}

function row(...cells) {
  return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
}

function modelRow(model, isDefault, isCurrent) {
  const facts = [
    describeWork(model.sessions),
    size(model.needed_bytes),
    model.sees && "sees pictures",
    model.gpu_bytes && `${size(model.gpu_bytes)} on the GPU`,
    !["loading", "unloading"].includes(model.state) && describeStay(model),
  ];
  const lines = [
    element("small", "", facts.filter(Boolean).join(", ")),
    ...(model.problem ? [element("small", "bad", model.problem)] : []),
    ...model.caveats.map((caveat) => element("small", "warning", caveat)),
  ];
  const name = shortName(model.name) + (isDefault ? " (default)" : "");
  return row(stateLabel(model.state, isCurrent), element("div", "", name, ...lines));
}

function describeStay({ seconds_left: seconds, requests }) {
  if (seconds === null) return "stays loaded";
  const time = seconds < 120 ? `${Math.round(seconds)}\u00a0s` : `${Math.round(seconds / 60)}\u00a0min`;
  return requests ? `unloads ${time} after its work` : `unloads in ${time}`;
}

function instanceRow(instance, hasSeveralModels, isCurrent) {
  const state = stateLabel(instance.state, isCurrent);
  const name = instance.role !== "router" && instance.model ? shortName(instance.model) : instance.uri;
  const facts = [
    hasSeveralModels && instance.serves && shortName(instance.serves) !== name && `for ${shortName(instance.serves)}`,
    instance.kernels,
    instance.load !== undefined && `load ${instance.load}%`,
    instance.acceptance && `${Math.round(100 * instance.acceptance)}%\u00a0accepted`,
    instance.restarts && (instance.restarts === 1 ? "1 restart" : `${instance.restarts} restarts`),
  ];
  return row(instance.role, state, element("div", "", name, element("small", "", facts.filter(Boolean).join(", "))));
}

function tierRow([name, tier]) {
  const meter = element("meter", "");
  meter.value = tier.bytes / (tier.budget_bytes || 1);
  return row(name, meter, `${size(tier.bytes)} of ${size(tier.budget_bytes)}`, `${tier.hits} hits`);
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

/** This matters only on a narrow screen, where the open panel covers the chat. */
export function setPanelOpen(isOpen) {
  byId("panel").classList.toggle("open", isOpen);
  byId("show-panel").setAttribute("aria-expanded", isOpen);
}

byId("show-panel").addEventListener("click", () => setPanelOpen(!byId("panel").classList.contains("open")));
