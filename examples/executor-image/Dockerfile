# docker build --tag callyard .
# docker build --tag callyard-clock examples/executor-image
ARG BASE=callyard
FROM $BASE
COPY requirements.txt ./
USER root
RUN pip install --no-cache-dir --constraint /opt/callyard/constraints.txt --requirement requirements.txt
USER 10001:10001
COPY clock.py ./
CMD ["executor", "clock:tools", "--no-register"]
