// Pictures for a message. The browser shrinks each one, since every turn sends the whole chat again.

import { Problem } from "./api.js";

const LONGEST_SIDE = 1536;

// A JPEG data URL: upright, and on white where the file is transparent.
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Problem(`${file.name} is not a picture that this browser reads.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas.toDataURL("image/jpeg", 0.9);
}

export function pictureView(url, index) {
  return Object.assign(new Image(), { src: url, alt: `Picture ${index + 1}`, className: "picture" });
}

// A message as the API takes it.
export function withPictures({ role, content, pictures = [] }) {
  if (!pictures.length) return { role, content };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, ...(content ? [{ type: "text", text: content }] : [])] };
}
