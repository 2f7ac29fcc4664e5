"""Video models behind a vendor's API. Each video is a paid job: submit, poll, download."""
