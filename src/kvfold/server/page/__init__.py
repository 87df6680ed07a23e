"""The chat page. `static/` is what the browser runs, as it is, and its chats go through `apis/page.py`."""
