repo:
  namespace: farspan
  api: v2.0
