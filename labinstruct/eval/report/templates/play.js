// Only the videos in sight are loaded and played: a browser can hold few at once.
const sight = new IntersectionObserver((changes) => {
  for (const { target: video, isIntersecting } of changes) {
    if (isIntersecting) video.play().catch(() => {});
    else if (video.readyState) video.load();
  }
});
document.querySelectorAll("video").forEach((video) => sight.observe(video));
