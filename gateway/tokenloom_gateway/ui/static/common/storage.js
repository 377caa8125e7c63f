// Values that last as long as the tab. Gateways behind one origin are kept apart by their paths.

const fullName = (name) => `tokenloom ${name} for ${location.pathname}`;

export const recall = (name) => withStorage((storage) => storage.getItem(fullName(name))) ?? "";

export function remember(name, value) {
  withStorage((storage) => (value ? storage.setItem(fullName(name), value) : storage.removeItem(fullName(name))));
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // a browser that blocks cookies blocks storage too
  }
}
