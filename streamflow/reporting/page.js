for (const list of document.querySelectorAll(".searchable")) {
  const box = list.querySelector("input");
  const items = [...list.querySelector(".items").children];
  const texts = items.map((item) => item.textContent.toLowerCase());
  const filter = () => {
    const words = box.value.toLowerCase().split(/\s+/);
    items.forEach((item, i) => (item.hidden = !words.every((word) => texts[i].includes(word))));
    list.querySelector("output").textContent = `${items.filter((item) => !item.hidden).length} of ${items.length}`;
  };
  box.addEventListener("input", filter);
  filter();
}
