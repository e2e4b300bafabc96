// It loads before the page is drawn, so that the chosen theme never flashes.
document.documentElement.dataset.theme = localStorage.getItem("twopool-theme") ?? "";
