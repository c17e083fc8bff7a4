# Copy it into ~/.config/dask/ on every machine of the cluster.
distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: /etc/dask/tls/cert.pem
      scheduler: {cert: /etc/dask/tls/cert.pem, key: /etc/dask/tls/key.pem}
      worker: {cert: /etc/dask/tls/cert.pem, key: /etc/dask/tls/key.pem}
      client: {cert: /etc/dask/tls/cert.pem, key: /etc/dask/tls/key.pem}
  scheduler: {http: {routes: []}}
  worker: {http: {routes: []}}
