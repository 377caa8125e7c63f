// Images: from a file to what is sent, and to a thumbnail of just that.

import { element } from "../common/dom.js";

// A request holds every image of its chat and may have 8 MiB, and models scale images down anyway.
const LONGEST_SIDE = 1536;
const KEPT_BYTES = 512 * 1024;
const KEPT_TYPES = ["image/png", "image/jpeg", "image/webp"];
const JPEG_QUALITY = 0.88;
const THUMBNAIL_SIDE = 480;

/** A small image stays as it is, and any other becomes a JPEG. */
export async function prepareImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const isSmall = file.size <= KEPT_BYTES && Math.max(bitmap.width, bitmap.height) <= LONGEST_SIDE;
  // A copy, since a File can no longer be read once it has changed on disk.
  if (isSmall && KEPT_TYPES.includes(file.type)) return new Blob([await file.arrayBuffer()], { type: file.type });
  const canvas = draw(bitmap, element("canvas"), LONGEST_SIDE);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", JPEG_QUALITY));
}

/** A canvas, because the page's policy lets an <img> load only the gateway's own files. */
export function thumbnail(image, index) {
  const canvas = Object.assign(element("canvas", "thumbnail"), { role: "img", ariaLabel: `Image ${index + 1}` });
  createImageBitmap(image).then((bitmap) => draw(bitmap, canvas, THUMBNAIL_SIDE));
  return canvas;
}

export function dataUrlOf(image) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(image);
  });
}

function draw(bitmap, canvas, longestSide) {
  const scale = Math.min(1, longestSide / Math.max(bitmap.width, bitmap.height));
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height); // JPEG would turn transparency black
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas;
}
