// Keeps the end of a scrolling box in view, until its reader scrolls up.

const NEAR_END_PIXELS = 8;

/** Returns a function that goes back to the end. */
export function followEnd(box) {
  let following = true;
  let lastTop = 0;
  let frame;

  function noteScroll() {
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PIXELS;
    following = atEnd || (following && box.scrollTop >= lastTop);
    lastTop = box.scrollTop;
  }

  // Once a frame, since measuring lays the page out and many tokens may come in one.
  function catchUp() {
    frame ??= requestAnimationFrame(() => {
      frame = undefined;
      if (!following) return;
      box.scrollTop = box.scrollHeight;
      lastTop = box.scrollTop;
    });
  }

  box.addEventListener("scroll", noteScroll);
  new ResizeObserver(catchUp).observe(box);
  new MutationObserver(catchUp).observe(box, { subtree: true, childList: true, characterData: true });
  return () => {
    following = true;
    lastTop = 0;
    catchUp();
  };
}
