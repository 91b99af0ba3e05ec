/**
 * Moves the focus within a zone's tile grid on the arrow, Home and End keys. Each grid is a single tab stop.
 * @param {KeyboardEvent} event
 */
export function handleTileKeydown(event) {
  const grid = event.target instanceof HTMLElement && event.target.closest(".tile-grid");
  if (!grid || event.altKey || event.ctrlKey || event.metaKey) return;

  const tiles = [...grid.querySelectorAll("button")];
  const focusedIndex = tiles.findIndex((tile) => tile.matches(":focus"));
  const columnCount = tiles.filter((tile) => tile.offsetTop === tiles[0]?.offsetTop).length;
  /** @type {Record<string, number>} */
  const targetIndexByKey = {
    ArrowLeft: focusedIndex - 1,
    ArrowRight: focusedIndex + 1,
    ArrowUp: focusedIndex - columnCount,
    ArrowDown: focusedIndex + columnCount,
    Home: 0,
    End: tiles.length - 1,
  };
  const targetIndex = targetIndexByKey[event.key];
  if (targetIndex === undefined) return;

  event.preventDefault();
  tiles[targetIndex]?.focus();
}
