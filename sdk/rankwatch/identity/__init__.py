"""Who a process is: its run, its attempt and its place among the ranks."""
