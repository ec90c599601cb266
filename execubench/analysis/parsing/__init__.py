"""From a raw folder to tables of requests and samples."""
