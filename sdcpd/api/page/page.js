// Joins the parts of the page.

import { Chat } from "./chat.js";
import { byId } from "./dom.js";
import { connectBox } from "./message_box.js";
import { watchDaemon } from "./monitor.js";
import { chosenModel } from "./picker.js";
import { setPanelOpen } from "./status_view.js";
import { recall, remember } from "./storage.js";
import { connectTray } from "./tray.js";

const chat = new Chat(connectSwitch("plain", (isOn) => chat.setPlain(isOn)));
const askForStatus = watchDaemon((status, whyNoStatus) => chat.noteStatus(status, whyNoStatus));

connectBox({
  onSend(question, pictures) {
    chat.ask(question, pictures, chosenModel());
    askForStatus();
  },
  onStop: () => chat.stop(),
});
connectTray(() => chat.store());
chat.resume();
byId("new").addEventListener("click", () => {
  setPanelOpen(false);
  chat.clear();
});

// Storing at each token would cost too much, so a running answer is stored as the page goes away.
// A phone may discard a hidden tab without any further event.
window.addEventListener("pagehide", () => chat.store());
document.addEventListener("visibilitychange", () => {
  if (document.hidden) chat.store();
});

const setColoured = (isOn) => byId("chat").classList.toggle("coloured", isOn);
setColoured(connectSwitch("colours", setColoured));

/** Makes a switch keep its position across a reload, and returns whether it is on. */
function connectSwitch(id, onChange) {
  const input = byId(id);
  const stored = recall(id);
  if (stored) input.checked = stored === "on";
  input.addEventListener("change", () => {
    remember(id, input.checked ? "on" : "off");
    onChange(input.checked);
  });
  return input.checked;
}
