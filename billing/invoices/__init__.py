"""From rollups and plans to numbered documents, and what is paid and credited against them."""
