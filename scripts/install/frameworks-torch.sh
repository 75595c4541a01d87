#!/bin/sh
# The frameworks that are built on torch. DeepSpeed's build must see torch, and compiles no operators.
DS_ACCELERATOR=cpu DS_BUILD_OPS=0 exec sh scripts/install/layered-venv.sh torch-frameworks --no-build-isolation \
    torch==2.13.0 deepspeed==0.20.3 megatron-core==0.16.1 transformers==5.27.1 accelerate==1.16.0 lightning==2.6.6 \
    trl==1.20.0 peft==0.22.0 datasets==5.2.0
