// Asks the daemon how it is, again and again, and passes on what it says.

import { getReport, KeyRefused } from "./api.js";
import { askForKey, stopAskingForKey, whenKeyIsGiven } from "./key_form.js";
import { offerModels } from "./picker.js";
import { showNoStatus, showStatus } from "./status_view.js";

const STATUS_PERIOD_MS = 1500;
// Listing the models reads the daemon's disk, and between restarts only an import changes the list.
const MODELS_PERIOD_MS = 15_000;

/**
 * `onReport` is given each status, or null and the reason why there is none.
 *
 * Returns a function that asks at once.
 */
export function watchDaemon(onReport) {
  let timer;
  let numPolls = 0;
  // This says which process last listed its models, and when.
  let listing = null;

  async function fetchReports() {
    const status = await getReport("status");
    const pid = status.instances[0]?.pid;
    if (listing && listing.pid === pid && performance.now() < listing.at + MODELS_PERIOD_MS) return { status };
    return { status, pid, models: (await getReport("v1/models")).data };
  }

  async function poll() {
    clearTimeout(timer);
    const number = ++numPolls;
    const { status, pid, models, error } = await fetchReports().catch((error) => ({ error }));
    // A poll that a later one has overtaken may have been sent with the old key.
    if (number !== numPolls) return;
    // A refused key stays refused, and each try would be another line in the daemon's log.
    if (!document.hidden && !(error instanceof KeyRefused)) timer = setTimeout(poll, STATUS_PERIOD_MS);
    if (error) {
      listing = null;
      showNoStatus(error.message);
      if (error instanceof KeyRefused) askForKey(error.message);
      onReport(null, error.message);
      return;
    }
    if (models) {
      listing = { pid, at: performance.now() };
      offerModels(models);
    }
    stopAskingForKey();
    showStatus(status);
    onReport(status, "");
  }

  whenKeyIsGiven(poll);
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) poll();
  });
  poll();
  return poll;
}
