// Charts the speed and the drafting of the latest answer.

import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";

// Tokens that come this close together share an entry. So do those that had piled up while the page
// was cut off, which would otherwise show as a burst of speed.
const ENTRY_SECONDS = 0.2;
const SMOOTHING_ENTRIES = 4;
// A long answer has far more entries than a chart has pixels, so a point may stand for many.
const MAX_POINTS = 160;
const STORED_NAME = "charts-1";
const BEFORE_THE_ANSWER = { rounds: 0, tokens: 0, accepted: 0 };

// Each entry holds the totals of the answer up to one moment.
let totals = JSON.parse(recall(STORED_NAME) ?? "[]");

export function clearCharts() {
  totals = [];
  drawCharts();
}

/** Keeps as many entries across a reload as the charts can show. */
export function storeCharts() {
  const stride = Math.ceil(totals.length / MAX_POINTS);
  const kept = totals.filter((_, index) => index % stride === 0 || index === totals.length - 1);
  remember(STORED_NAME, JSON.stringify(kept));
}

export function noteToken(origin) {
  // Unlike the page's own clock, the date runs on through a reload.
  const seconds = Date.now() / 1000;
  const last = totals.at(-1) ?? BEFORE_THE_ANSWER;
  const since = seconds < last.since + ENTRY_SECONDS ? totals.pop().since : seconds;
  totals.push({ since, seconds, ...totalsOf(last.tokens + 1, last.accepted + Number(origin !== "verifier")) });
}

function totalsOf(tokens, accepted) {
  // A round adds one token of the verifier's own to those that it accepts, unless the answer ends first.
  return { rounds: Math.max(1, tokens - accepted), tokens, accepted };
}

/** `timings` are the daemon's own figures, which come at the end of an answer and replace the page's. */
export function drawCharts(timings) {
  const speed = (from, to) => ratio("tokens", "seconds", from, to);
  const share = (from, to) => 100 * ratio("accepted", "tokens", from, to);
  const length = (from, to) => ratio("tokens", "rounds", from, to);
  const whole = timings ? totalsOf(timings.predicted_n, timings.draft_n_accepted) : totals.at(-1);
  const perSecond = timings ? timings.predicted_per_second : whole && speed(totals[0], whole);
  const labels = { speed: "", share: "", length: "" };
  // An answer that came in one round has no speed.
  if (perSecond) labels.speed = perSecond.toFixed(1);
  if (whole) {
    labels.share = `${Math.round(share(BEFORE_THE_ANSWER, whole))}%`;
    labels.length = length(BEFORE_THE_ANSWER, whole).toFixed(1);
  }
  plot("speed", series(speed), labels.speed);
  plot("share", series(share), labels.share, 100);
  plot("length", series(length), labels.length);
}

function ratio(numerator, denominator, from, to) {
  const divisor = to[denominator] - from[denominator];
  return divisor ? (to[numerator] - from[numerator]) / divisor : 0;
}

function series(measure) {
  const stride = Math.ceil(totals.length / MAX_POINTS);
  const span = Math.max(stride, SMOOTHING_ENTRIES);
  const values = [];
  for (let index = 1; index < totals.length; index += stride) {
    values.push(measure(totals[Math.max(0, index - span)], totals[index]));
  }
  return values;
}

function plot(name, values, label, top = Math.ceil(Math.max(1, ...values))) {
  const chart = byId(`${name}-chart`);
  const svgElement = (tag, attributes) => {
    const made = document.createElementNS(chart.namespaceURI, tag);
    for (const [attribute, value] of Object.entries(attributes)) made.setAttribute(attribute, value);
    return made;
  };
  // The line has units of its own and is stretched to fit, so it can be drawn while out of sight.
  // The top fifth is left for the scale.
  const viewBox = `0 ${-top / 4} ${Math.max(1, values.length - 1)} ${top * 1.27}`;
  const area = svgElement("svg", { viewBox, preserveAspectRatio: "none" });
  const points = values.map((value, index) => `${index},${top - value}`).join(" ");
  area.append(svgElement("polyline", { points }));
  const scale = svgElement("text", { y: 9 });
  scale.textContent = values.length ? top : "";
  chart.replaceChildren(area, scale);
  byId(name).value = label;
}
