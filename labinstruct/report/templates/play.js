// The videos of a player play in step, by one clock. A shorter one waits on its last frame.
// Only the videos in view are loaded, because a browser can hold only a few at once.
const MAX_DRIFT_SECONDS = 0.1;
const links = new WeakMap();
const players = new WeakMap();

class Player {
  seen = new Set();
  running = [];
  sought = new Map();
  time = 0;
  isPlaying = !matchMedia("(prefers-reduced-motion: reduce)").matches;

  constructor(element) {
    const controls = element.querySelector(".controls");
    [this.button, this.scrubber, this.clock, this.speed] = controls.children;
    controls.hidden = !element.querySelector("video");
    const toggle = () => this.setPlaying(!this.isPlaying);
    this.button.addEventListener("click", toggle);
    this.speed.addEventListener("input", () => this.halt());
    this.scrubber.addEventListener("input", () => {
      this.setPlaying(false);
      this.time = this.scrubber.valueAsNumber;
    });
    // The step is fine enough for any frame rate, and so too fine for the arrow keys.
    this.scrubber.addEventListener("keydown", (event) => {
      if (event.key === "ArrowRight") this.scrubber.stepUp(4);
      if (event.key === "ArrowLeft" && this.scrubber.valueAsNumber > 0.05) this.scrubber.stepDown(4);
    });
    for (const video of element.querySelectorAll("video")) {
      links.set(video, video.getAttribute("src"));
      players.set(video, this);
      video.title = "Click to pause or play. Double-click for the full screen.";
      video.addEventListener("click", toggle);
      video.addEventListener("dblclick", () => video.requestFullscreen());
      video.addEventListener("error", () => showFailure(video));
      // If a browser can decode only the sound, it plays that and reports no error.
      video.addEventListener("loadedmetadata", () => video.videoWidth || showFailure(video));
      videosInView.observe(video);
    }
    this.setPlaying(this.isPlaying);
  }

  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    this.button.textContent = isPlaying ? "Pause" : "Play";
    this.halt();
  }

  show(video) {
    if (this.seen.has(video)) return;
    this.halt();
    Object.assign(video, { preload: "auto", src: links.get(video) });
    this.seen.add(video);
    this.frame ??= requestAnimationFrame(() => this.tick());
  }

  hide(video) {
    if (!this.seen.delete(video)) return;
    this.halt();
    video.removeAttribute("src");
    video.load();
  }

  halt() {
    for (const video of this.running) video.pause();
    this.running = [];
    this.sought.clear();
  }

  tick() {
    this.frame = this.seen.size ? requestAnimationFrame(() => this.tick()) : null;
    const videos = [...this.seen].filter((video) => video.readyState);
    if (!videos.length) return;
    const end = Math.max(...videos.map((video) => video.duration));
    if (this.running.length) this.follow();
    else if (this.align(videos) && this.isPlaying && videos.length === this.seen.size) this.start();
    if (this.isPlaying && this.time >= end) {
      this.halt();
      this.time = 0;
    }
    this.scrubber.max = Math.max(this.scrubber.max, end);
    this.scrubber.value = this.time;
    const seconds = `${this.time.toFixed(1)} s`;
    if (this.clock.textContent !== seconds) this.clock.textContent = seconds;
  }

  // Returns whether every video stands at the clock's time.
  align(videos) {
    for (const video of videos) {
      if (video.seeking || this.sought.get(video) === this.time) continue;
      video.currentTime = Math.min(this.time, video.duration);
      this.sought.set(video, this.time);
    }
    return videos.every((video) => !video.seeking && video.readyState >= video.HAVE_CURRENT_DATA);
  }

  start() {
    this.running = [...this.seen].filter((video) => this.time < video.duration);
    for (const video of this.running) {
      video.playbackRate = this.speed.value;
      video.play().catch((error) => error.name === "NotAllowedError" && this.setPlaying(false));
    }
  }

  follow() {
    const timeOf = (video) => (video.ended ? video.duration : video.currentTime);
    this.time = Math.max(...this.running.map(timeOf));
    const lags = (video) => !video.ended && this.time - video.currentTime > MAX_DRIFT_SECONDS;
    if (this.running.some(lags)) this.halt();
  }
}

const videosInView = new IntersectionObserver((changes) => {
  for (const { target: video, isIntersecting } of changes) {
    if (isIntersecting && video.isConnected) players.get(video).show(video);
    else players.get(video).hide(video);
  }
});

function release(video) {
  videosInView.unobserve(video);
  players.get(video).hide(video);
}

function showFailure(video) {
  const link = Object.assign(document.createElement("a"), {
    href: links.get(video),
    textContent: "Open the file",
  });
  const message = Object.assign(document.createElement("p"), { className: "absent" });
  message.append("This video cannot be played. Its file is missing, or this browser lacks its codec. ", link);
  release(video);
  video.replaceWith(message);
}

function startPlayers(within) {
  for (const element of within.querySelectorAll(".player")) new Player(element);
}

function stopPlayers(within) {
  within.querySelectorAll("video").forEach(release);
}

startPlayers(document);
