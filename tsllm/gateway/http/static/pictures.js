// Reads pictures, and shrinks them, since every turn sends the whole chat again.

// The longest side and the JPEG quality. A picture is kept at the first, and sent at a later one if the request is too large.
// The steps are few, so that a picture's bytes seldom change between turns and the server's cache knows it.
export const SIZES = [[1536, 0.9], [1536, 0.7], [1280, 0.6], [1024, 0.6], [768, 0.6], [512, 0.6]];

const shrunk = new WeakMap(); // picture: its URL at each size

// A JPEG data URL: upright, and on white where the image is transparent.
function encode(image, [longestSide, quality]) {
  const scale = Math.min(1, longestSide / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", quality);
}

export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    const step = /^text\/|json$/.test(file.type) ? "Paste its text into the message" : "Attach it as a JPEG or PNG";
    throw new Error(`${file.name} is not a picture that this browser reads. ${step}.`);
  });
  try {
    return encode(bitmap, SIZES[0]);
  } finally {
    bitmap.close();
  }
}

export async function urlAt(picture, size) {
  if (!shrunk.has(picture)) shrunk.set(picture, [picture.url]);
  const urls = shrunk.get(picture);
  if (!urls[size]) {
    const image = await new Promise((resolve, reject) => {
      const loading = Object.assign(new Image(), { onload: () => resolve(loading), onerror: reject, src: picture.url });
    });
    urls[size] = encode(image, SIZES[size]);
  }
  return urls[size];
}
