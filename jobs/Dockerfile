# The image for rayjob.yaml, which has not been built. From the root of the checkout:
#   docker build -f jobs/Dockerfile -t registry.example.com/wdsray:0.1.0 .
FROM python:3.11.7
WORKDIR /opt/wdsray
COPY pyproject.toml constraints.txt README.md ./
COPY wdsray wdsray
COPY jobs jobs
COPY examples examples
RUN pip install --no-cache-dir --constraint constraints.txt '.[all]'
