# The image for rayjob.yaml. From the root of the checkout:
#   docker build -f jobs/Dockerfile -t registry.example.com/wdsray:0.1.0 .
FROM python:3.11.7
WORKDIR /opt/wdsray
COPY pyproject.toml setup.py constraints.txt README.md ./
COPY wdsray wdsray
COPY jobs jobs
COPY examples examples

# Ray's workers import from this folder first, so the C extensions are built in place.
RUN pip install --no-cache-dir --constraint constraints.txt --editable '.[all]'
# They are optional, so pip would not say that one had failed to build.
RUN python -c 'from wdsray.media import _jpeg_window, _png, _resize'
