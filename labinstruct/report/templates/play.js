// Load and play only the visible videos, because a browser can hold only a few at once.
const observer = new IntersectionObserver((changes) => {
  for (const { target: video, isIntersecting } of changes) {
    if (isIntersecting) video.play().catch(() => {});
    // This also cancels a request to play a video that is still loading.
    else if (!video.paused || video.readyState) video.load();
  }
});

function showFailure(video) {
  const link = Object.assign(document.createElement("a"), {
    href: video.getAttribute("src"),
    textContent: "Open the file",
  });
  const message = Object.assign(document.createElement("p"), { className: "absent" });
  message.append("This video cannot be played. Its file is missing, or this browser lacks its codec. ", link);
  observer.unobserve(video);
  video.replaceWith(message);
}

for (const video of document.querySelectorAll("video")) {
  video.addEventListener("error", () => showFailure(video));
  // If a browser can decode only the sound, it plays that and reports no error.
  video.addEventListener("loadedmetadata", () => video.videoWidth || showFailure(video));
  observer.observe(video);
}
