"""What each method costs in time, memory and operations, as ratios that are measured side by side."""
