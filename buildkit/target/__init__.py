"""The machine that a build is for: its profile, and the policy and platform tags that follow."""
