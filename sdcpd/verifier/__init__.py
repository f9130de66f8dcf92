"""The role that runs the target model and alone commits output."""
