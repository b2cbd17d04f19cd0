"""A mixture's fused experts: finding them, adapting them, and running tokens through them on any rank."""
