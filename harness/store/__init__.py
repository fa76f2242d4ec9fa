"""The MLflow store. Nothing else imports mlflow."""
