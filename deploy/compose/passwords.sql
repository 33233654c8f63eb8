\getenv password OWNER_PASSWORD
ALTER ROLE orchestrator_owner PASSWORD :'password';
\getenv password WORKER_PASSWORD
ALTER ROLE orchestrator_worker PASSWORD :'password';
\getenv password BACKEND_PASSWORD
ALTER ROLE orchestrator_backend PASSWORD :'password';
