"""What the commands and the chat page share: documents, a chat's turns, saved chats, and the Markdown of a reply."""
