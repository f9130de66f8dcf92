// Keeps strings across a reload. They belong to one tab and go when it closes, so two tabs never
// overwrite each other's conversation. The page works all the same if the browser forbids storage.

// A spare value is kept only in room that no other value needs.
const SPARE = "spare-";

export function recall(name) {
  try {
    return sessionStorage.getItem(name);
  } catch {
    return null;
  }
}

/** Returns whether the browser took the value. */
export function remember(name, value) {
  if (put(name, value)) return true;
  forgetSpares();
  return put(name, value);
}

export function recallSpare(name) {
  return recall(SPARE + name);
}

/** Returns whether there was room for the value. */
export function rememberSpare(name, value) {
  return put(SPARE + name, value);
}

export function forgetSpares() {
  try {
    for (const name of Object.keys(sessionStorage)) {
      if (name.startsWith(SPARE)) sessionStorage.removeItem(name);
    }
  } catch {
    // Where storage is forbidden, there are none.
  }
}

function put(name, value) {
  try {
    sessionStorage.setItem(name, value);
    return true;
  } catch {
    return false;
  }
}
