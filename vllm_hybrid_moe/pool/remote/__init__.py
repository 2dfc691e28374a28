"""Units on other machines. A relay beside the device answers each one's mailbox for it."""
