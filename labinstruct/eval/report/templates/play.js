// Load and play only the visible videos, because a browser can hold only a few at once.
const observer = new IntersectionObserver((changes) => {
  for (const { target: video, isIntersecting } of changes) {
    if (isIntersecting) video.play().catch(() => {});
    else if (video.readyState) video.load();
  }
});
document.querySelectorAll("video").forEach((video) => observer.observe(video));
