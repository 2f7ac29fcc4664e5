"""Models behind a vendor's API, where each video is a paid job: submit, poll, download."""
