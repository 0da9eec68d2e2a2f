"""From data to a fitted mixture.

The data goes forward once:
validate (`inputs`) → encode (`problem`) → `search` → finish (`solve`) → report (`result`).
"""
