// The pictures in a conversation: reading their files, showing them, and keeping them across a reload.

import { element } from "./dom.js";
import { forgetSpares, recallSpare, rememberSpare } from "./storage.js";

export const FORMATS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const SIGNATURES = /^(\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8)/s;
const MAX_FILE_MIB = 32;
// A tab's storage holds about five million characters, which one photo would fill. So a picture
// whose data URL is longer than this is stored as a smaller copy.
const MAX_UNCHANGED_LENGTH = 500_000;
const COPY_SIDE_PX = 1600;
const COPY_QUALITY = 0.8;

export class Picture {
  /** The model gets `url`. `copy` is shown and stored. Both are null if a reload has lost them. */
  constructor(id, name, url, copy = url) {
    Object.assign(this, { id, name, url, copy });
  }

  /** Throws an error that a person can read. */
  static async read(file) {
    if (file.size > MAX_FILE_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_FILE_MIB} MiB.`);
    const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
    let bitmap;
    try {
      bitmap = await createImageBitmap(file);
      // The browser may know formats that the daemon does not, and a file's name may hide that.
      const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
      if (!SIGNATURES.test(start)) return new Picture(id, file.name, copyOf(bitmap));
      const url = await dataUrlOf(file);
      return new Picture(id, file.name, url, url.length > MAX_UNCHANGED_LENGTH ? copyOf(bitmap) : url);
    } catch {
      throw new Error(`${file.name} is damaged, or is not a PNG, JPEG, WebP or GIF file.`);
    } finally {
      bitmap?.close();
    }
  }

  static recalled({ id, name }) {
    return new Picture(id, name, recallSpare(id));
  }

  /** The pixels are stored apart, so that they never crowd out a text. */
  toJSON() {
    return { id: this.id, name: this.name };
  }

  /** Returns what stands for it in a message. */
  part() {
    if (!this.url) return { type: "input_text", text: "[A picture was here, which is no longer at hand.]" };
    return { type: "input_image", image_url: this.url };
  }

  view() {
    if (!this.copy) return element("span", "lost", `${this.name} was lost in a reload.`);
    return Object.assign(element("img", ""), { src: this.copy, alt: this.name, title: this.name });
  }
}

/** Stores those that fit, the last first, and returns how many were left out. */
export function storePictures(pictures) {
  forgetSpares();
  return [...new Set(pictures.toReversed())].filter(({ id, copy }) => copy && !rememberSpare(id, copy)).length;
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function copyOf(bitmap) {
  const scale = Math.min(1, COPY_SIDE_PX / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(element("canvas", ""), { width, height });
  const pen = canvas.getContext("2d");
  // JPEG has no transparency. The daemon too puts white behind a picture.
  pen.fillStyle = "white";
  pen.fillRect(0, 0, width, height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", COPY_QUALITY);
}
