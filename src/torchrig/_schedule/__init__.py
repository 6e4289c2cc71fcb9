"""What runs where and when. Decisions only: nothing here touches a process."""
